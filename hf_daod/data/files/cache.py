"""Keep arrays that are slow to derive from a dataset's files, outside the dataset."""

import hashlib
import logging
import os
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
_VERSION = 2  # raised whenever a reader derives something else from the same files


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hf_daod")
    return Path(os.environ.get("HF_DAOD_CACHE") or default).expanduser()


def cached_arrays(kind: str, files: Sequence[str], derive: Callable[[], Arrays]) -> Arrays:
    """What `derive()` gave for these files, as long as none of them has changed."""
    key = hashlib.sha256(os.fsencode("\0".join(files))).hexdigest()[:32]
    entry = cache_folder() / "labels" / f"{kind}-{key}.npz"
    state = _state_of(files)  # taken first, so that a file edited while it is read is read again next time
    absent_or_damaged = suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    with absent_or_damaged, open(entry, "rb") as file, np.load(file, allow_pickle=False) as stored:
        if stored["state"] == state:
            return {name: stored[name] for name in stored.files if name != "state"}
    logger.info("Reading %s from %d files, such as %s. The result is cached.", kind, len(files), files[0])
    arrays = derive()
    try:
        _store(entry, {**arrays, "state": state})
    except OSError as error:
        logger.warning("Can't cache labels in %s: %s. HF_DAOD_CACHE names another folder.", entry.parent, error)
    return arrays


def _state_of(files: Sequence[str]) -> str:
    digest = hashlib.sha256(b"%d" % _VERSION)
    for path in files:
        try:
            status = os.stat(path)
            # Archives and `cp -p` restore the time of modification, but not that of the last change.
            digest.update(b"%d %d %d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except (OSError, ValueError):
            digest.update(b"absent;")
    return digest.hexdigest()


def _store(entry: Path, arrays: dict[str, Any]) -> None:
    """Other processes see the whole entry or none."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch, entry.name)
        np.savez(draft, **arrays)
        draft.chmod(0o600)  # it may hold thumbnails of private images
        draft.replace(entry)
