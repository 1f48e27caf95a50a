"""predict's output folder. Only what predict wrote there, and nobody has changed since, is ever replaced."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic, write_text

DETECTIONS, ANNOTATIONS, PICTURES = "detections.json", "annotations.json", "pictures"
_RECEIPT = ".hf-daod-predict"  # a line for each output, with its fingerprint


def _fingerprint(path: Path) -> str:
    """Of a file's content, or of the names and contents in a folder."""
    digest = hashlib.sha256()
    for file in filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path]):
        with file.open("rb") as content:
            digest.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def _is_ours(path: Path) -> bool:
    receipt = path.with_name(_RECEIPT)
    if path.is_symlink() or not (path.exists() and receipt.is_file()):
        return False
    return _fingerprint(path).encode() in receipt.read_bytes().split()


def _require_replaceable(folder: Path, names: Sequence[str]) -> None:
    for path in (folder / name for name in names):
        if os.path.lexists(path) and not _is_ours(path):
            raise UserError(
                f"{path} exists, and predict didn't write it, or it was changed since. "
                "Move it away, or choose another --output."
            )


def check_output(folder: Path, names: Sequence[str], inputs: Sequence[str]) -> None:
    """`inputs` are the places that the data is read from."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--output {folder} is a file. Give a folder.")
    for place in (Path(each).expanduser().resolve() for each in inputs):
        if folder.resolve().is_relative_to(place):
            raise UserError(
                f"--output {folder} is inside the data, where the results would later pass for its labels and "
                f"images. Choose a folder outside {place}."
            )
        if any(place.is_relative_to(folder.resolve() / name) for name in (DETECTIONS, ANNOTATIONS, PICTURES)):
            raise UserError(f"Writing to --output {folder} would replace the data, {place}. Choose another --output.")
    _require_replaceable(folder, names)


@contextmanager
def replacing(folder: Path, names: Sequence[str]) -> Iterator[dict[str, Path]]:
    """Yield a draft for each name. They take their places once all are whole."""
    with ExitStack() as stack:
        drafts = {name: stack.enter_context(atomic(folder / name)) for name in names}
        yield drafts
        _require_replaceable(folder, names)  # again, since hours may have passed
        if PICTURES not in names and _is_ours(folder / PICTURES):
            shutil.rmtree(folder / PICTURES)  # they show the earlier detections
        receipt = "".join(f"{_fingerprint(draft)} {name}\n" for name, draft in drafts.items())
    write_text(folder / _RECEIPT, receipt)
