"""Match the file names in a file of detections with a dataset's."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.splits import split_of_folders, split_role


def places_by_name(theirs: Iterable[str], ours: Sequence[str], file: str | Path) -> dict[str, int]:
    """For each of the file's names that means one of our images, that image's place.

    The paths may start at different folders, so the longest common ending decides. Names that differ in a folder match
    only if no name matches better, as when the images' folder was renamed, and never across splits.
    """
    waiting = {name: tuple(name.replace("\\", "/").removeprefix("./").split("/")) for name in theirs}
    free = {place: tuple(name.split("/")) for place, name in enumerate(ours)}
    exact = {parts: place for place, parts in free.items()}
    places = {name: exact[parts] for name, parts in waiting.items() if parts in exact}
    for renamed in (False, True):
        for depth in range(max(map(len, free.values()), default=0), 0, -1):
            taken = set(places.values())
            by_ending = grouped((parts[-depth:], place) for place, parts in free.items() if place not in taken)
            pairs = [
                (name, place)
                for name, parts in waiting.items()
                if name not in places and len(parts) >= depth
                for place in by_ending.get(parts[-depth:], ())
                if depth in (len(parts), len(free[place])) or (renamed and not _in_other_splits(parts, free[place]))
            ]
            _refuse_ambiguity(pairs, ours, file)
            places |= dict(pairs)
        if places:
            break
    return places


def _in_other_splits(first: Sequence[str], second: Sequence[str]) -> bool:
    return len({split_role(split_of_folders(parts[:-1])) for parts in (first, second)} - {None}) > 1


def _refuse_ambiguity(pairs: Sequence[tuple[str, int]], ours: Sequence[str], file: str | Path) -> None:
    named = [(name, ours[place]) for name, place in pairs]
    for candidates in (grouped(named), grouped(pair[::-1] for pair in named)):
        for name, others in candidates.items():
            if len(others) > 1:
                raise UserError(
                    f"{file}: several images are called {name}: {others[0]} and {others[1]}. "
                    "Name each by its path inside the data."
                )
