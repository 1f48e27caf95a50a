"""A run's output must not become part of its inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset


def inputs_around(
    output: Path, model: str | None, data: Mapping[str, tuple[Sequence[str], Dataset]]
) -> dict[str, Path]:
    """By flag, the input's folder that is or holds `output`. `data` has each flag's locations and what it opened."""
    # A label file's images may lie anywhere.
    folders = {role: [*map(Path, given), *dataset.image_folders()] for role, (given, dataset) in data.items()}
    folders |= {"model": [Path(model)]} if model is not None else {}
    around = [place for place in (output.resolve(), *output.resolve().parents) if place.exists()]
    return {
        role: folder
        for role, own in folders.items()
        for folder in map(Path.expanduser, own)
        if folder.is_dir() and any(map(folder.samefile, around))
    }


def require_apart(output: Path, around: Mapping[str, Path]) -> None:
    for role, folder in around.items():
        raise UserError(
            f"--output {output} would lie in --{role} ({folder}), and the run's files would become part of it. "
            "Choose an --output outside it."
        )
