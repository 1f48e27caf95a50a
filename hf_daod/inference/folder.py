"""The output of predict or suggest. Only what they wrote there, and nobody has changed since, is ever replaced."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic, scratch_folder
from hf_daod.core.ownership import Ledger, place_around

DETECTIONS, ANNOTATIONS, PICTURES = "detections.json", "annotations.json", "pictures"


def _fingerprint(path: Path) -> str:
    """Of a file's content, or of the names and contents in a folder."""
    digest = hashlib.sha256()
    for file in filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path]):
        with file.open("rb") as content:
            digest.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def _ledger(folder: Path, names: Sequence[str]) -> Ledger:
    """Each command has its own."""
    return Ledger(folder / f".hf-daod-{'predict' if DETECTIONS in names else 'suggest'}", _fingerprint)


def _require_replaceable(folder: Path, names: Sequence[str]) -> None:
    for path in (folder / name for name in names):
        if _ledger(folder, names).is_users(path):
            raise UserError(
                f"{path} exists, and this command didn't write it, or it was changed since. "
                "Move it away, or choose another --output."
            )


def check_output(folder: Path, names: Sequence[str], inputs: Sequence[str]) -> None:
    """`inputs` are the places that the data is read from."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output {folder} is a file. Give a folder.")
    if place := place_around(folder, inputs):
        raise UserError(
            f"--output {folder} is inside the data, where the results would later pass for its labels and "
            f"images. Choose a folder outside {place}."
        )
    for data in inputs:
        if place_around(data, (folder / name for name in (PICTURES, *names))):
            raise UserError(f"Writing to --output {folder} would replace the data, {data}. Choose another --output.")
    _require_replaceable(folder, names)


@contextmanager
def replacing(folder: Path, names: Sequence[str]) -> Iterator[dict[str, Path]]:
    """Yield a draft for each name. They take their places once all are whole."""
    with ExitStack() as stack:
        drafts = {name: stack.enter_context(atomic(folder / name)) for name in names}
        yield drafts
        _require_replaceable(folder, names)  # again, since hours may have passed
        if PICTURES not in names:
            pictures = folder / PICTURES
            with scratch_folder(pictures) as discarded:  # which also clears a killed command's draft
                if pictures.exists() and _ledger(folder, names).is_ours(pictures):
                    pictures.rename(discarded / PICTURES)  # they show the earlier detections
        _ledger(folder, names).enter(drafts.values())
