"""Writes that leave the old version or the new one, never a part of either."""

import hashlib
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from safetensors import SafetensorError

from hf_daod.core.errors import UserError


def _flush_names(folder: Path) -> None:
    """A rename must reach the disk before what it replaces is deleted. Not every system can flush a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _scratch_name(name: str) -> str:
    return f".{name}.partial"


def remove_drafts(folder: Path) -> None:
    """Remove what killed writers left in a folder that nobody else writes to."""
    for scratch in folder.glob(_scratch_name("*")):
        shutil.rmtree(scratch, ignore_errors=True)


def remove_draft_of(path: Path) -> None:
    shutil.rmtree(path.with_name(_scratch_name(path.name)), ignore_errors=True)


@contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, sqlite3.OperationalError) as error:
        raise UserError(
            f"Could not write {path}: {error}. Nothing that was saved before is lost. "
            "Free some space or fix the folder's permissions, then run the same command again."
        ) from error


@contextmanager
def scratch_folder(beside: Path, named: Path | None = None) -> Iterator[Path]:
    """An empty folder that is removed afterwards. A failure to write is told of `named`, by default of `beside`."""
    scratch = beside.with_name(_scratch_name(beside.name))
    try:
        with explaining_writes(named or beside):
            remove_draft_of(beside)
            scratch.mkdir(parents=True)
            yield scratch
    finally:
        remove_draft_of(beside)


def _settle(file: Path) -> None:
    with suppress(OSError):  # safetensors' files are private whatever the umask, which the folder has obeyed
        file.chmod(file.parent.stat().st_mode & 0o666)
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def move_flushed(file: Path, place: Path) -> None:
    """Move a whole file within its file system, over any that is there."""
    _settle(file)
    place.parent.mkdir(parents=True, exist_ok=True)
    file.replace(place)
    _flush_names(place.parent)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place at which to write a file or a folder; it becomes `path` once it is whole and on the disk."""
    with scratch_folder(path) as scratch:  # a folder, so that a library's own temporary files go with it
        draft = scratch / "new"
        yield draft
        for file in filter(Path.is_file, scratch.rglob("*")):
            _settle(file)
        if path.is_dir():  # a folder can't be renamed over another
            path.rename(scratch / "old")
        draft.replace(path)
        _flush_names(path.parent)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")
