"""Find the place that an entry of YOLO's YAML file states."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from hf_daod.data.filters import NothingKept
from hf_daod.data.splits import split_role

logger = logging.getLogger(__name__)


class WrongPath(NothingKept):
    """The data's settings state a place that doesn't exist."""


def resolve(entry: str, base: str, split: str, config: Path) -> Path:
    """The stated place. If the dataset was moved, the same place beside the YAML, unless other data could be meant."""
    here = config.parent
    entry, base = (os.path.expanduser(text.replace("\\", "/")) for text in (entry, base))
    root = Path(os.path.normpath(here / base))
    stated = Path(os.path.normpath(root / entry))
    if found := _existing(root, entry):
        return found
    for old_root, rest in _old_roots(entry, base, here):
        # The YAML may have been above the dataset's folder, or in a folder beside it.
        parts = PurePosixPath(old_root.lstrip("/")).parts
        named = [here.joinpath(*parts[start:]) for start in range(len(parts)) if ".." not in parts[start:]]
        found = next(filter(None, (_existing(place, rest) for place in [*named, here.parent / old_root])), None)
        if not found and _has_rival(Path(os.path.normpath(here / old_root)), rest, here):
            break
        if found := found or _existing(here, rest):
            logger.warning("%s: %s doesn't exist, so the split `%s` is read from %s.", config, stated, split, found)
            return found
    raise WrongPath(f"{config}: the split `{split}` is at {stated}, which doesn't exist. Correct the path.")


def _existing(root: Path, entry: str) -> Path | None:
    """Roboflow writes `../val/images` for `valid/images` in the root."""
    first, *rest = [part for part in PurePosixPath(entry).parts if part != ".."] or ["."]
    candidates = [root / entry]
    if split_role(first) and os.path.isdir(root):
        # A year tells splits apart, as in `val2014` and `val2017`.
        spellings = [name for name in sorted(os.listdir(root)) if split_role(name) == split_role(first)]
        respelled = [root.joinpath(name, *rest) for name in spellings if name.isalpha() and first.isalpha()]
        candidates = [root.joinpath(first, *rest), *candidates, *respelled]
    normal = (Path(os.path.normpath(candidate)) for candidate in candidates)
    return next(filter(os.path.exists, normal), None)


def _old_roots(entry: str, base: str, here: Path) -> Iterator[tuple[str, str]]:
    """Ways to part the stated path into a folder that this machine lacks and a path inside that."""
    is_absolute = bool(PureWindowsPath(entry).anchor)
    if base and not is_absolute and not os.path.exists(os.path.normpath(here / base)):
        yield base, entry
    parts = PurePosixPath(entry).parts
    # An ending that has lost the split's name would be the images of all splits.
    last = max((place for place, part in enumerate(parts) if split_role(part)), default=len(parts) - 1)
    for start in range(1, last + 1):
        old_root = str(PurePosixPath(*parts[:start]))
        if (is_absolute or parts[start - 1] == here.name) and not os.path.exists(here / old_root):
            yield old_root, "/".join(parts[start:])


def _has_rival(old_root: Path, rest: str, here: Path) -> bool:
    """Whether a folder next to the missing one has the same layout, so that the path is likely a misspelling."""
    if old_root.name == here.name or not os.access(old_root.parent, os.R_OK) or not old_root.parent.is_dir():
        return False
    return any(
        os.path.exists(folder / rest) for folder in old_root.parent.iterdir() if folder.resolve() != here.resolve()
    )
