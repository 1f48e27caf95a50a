"""Where a stream's files lie: in a local folder, or in one commit of a Hub repository. `datasets` reads them there."""

import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import fsspec

from hf_daod.core.errors import UserError
from hf_daod.data.streams.storage.paths import FIFTYONE_INDEX, walk
from hf_daod.data.streams.storage.tars import CheckedTar

BUFFER_BYTES = 4 << 20  # read at a time from a file

_BY_ID: WeakValueDictionary[str, "Store"] = WeakValueDictionary()


class Store:
    """Files that any thread can read at any offset."""

    name: str  # safe to publish
    location: str  # for messages
    commit: str | None = None  # None on disk
    sizes: dict[str, int]  # bytes by path, in order, without hidden files
    read: Callable[..., bytes]  # (path, start=0, stop=None): a slice of a file, cut at its end

    def image(self, path: str) -> Path | Callable[[], bytes]:
        """A file as `Record.image` takes it, unread."""
        return partial(self.read, path)

    def url(self, path: str = "") -> str:
        _BY_ID[str(id(self))] = self
        return f"{StoreFileSystem.protocol}://{id(self)}/{path}"

    def open(self, path: str) -> Any:
        return StoreFileSystem().open(self.url(path))

    def where(self, path: str) -> str:
        return f"{path} in {self.location}"


class LocalStore(Store):
    def __init__(self, location: Path) -> None:
        location = location.parent if location.name == FIFTYONE_INDEX else location
        self.name, self.location = Path(os.path.abspath(location)).name, str(location)
        self._root = (location if location.is_dir() else location.parent).absolute()
        paths = sorted(walk(location)) if location.is_dir() else [location.name]
        self.sizes = {path: (self._root / path).stat().st_size for path in paths if (self._root / path).is_file()}

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            with (self._root / path).open("rb") as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        except OSError as error:
            raise UserError(f"Can't read {self.where(path)}: {error.strerror}.") from error

    def image(self, path: str) -> Path:
        return self._root / path


class StoreFileSystem(fsspec.AbstractFileSystem):
    """`hf-daod://STORE/path`. Through it, the requests of `datasets` are cached and outlast faults."""

    protocol = "hf-daod"

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        store, _slash, name = (path := self._strip_protocol(path)).partition("/")
        if name not in _BY_ID[store].sizes:
            raise FileNotFoundError(name)
        return {"name": path, "type": "file", "size": _BY_ID[store].sizes[name]}

    def find(self, path: str, **_: Any) -> dict[str, Any]:
        store = path.partition("/")[0]
        return {file: self.info(file) for name in _BY_ID[store].sizes if (file := f"{store}/{name}").startswith(path)}

    def glob(self, path: str, **options: Any) -> Any:
        """A file's own name is no pattern, though it may hold brackets."""
        return {self._strip_protocol(path): self.info(path)} if self.isfile(path) else super().glob(path, **options)

    def cat_file(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        store, _, name = path.partition("/")
        return _BY_ID[store].read(name, start, end)

    def _open(self, path: str, **_: Any) -> Any:
        file = fsspec.spec.AbstractBufferedFile(self, path, cache_type="none")
        if path.lower().endswith(".tar"):
            return CheckedTar(file, BUFFER_BYTES)
        # The readers of files with an index ask for just what they need.
        return file if path.lower().endswith((".parquet", ".zip")) else io.BufferedReader(file, BUFFER_BYTES)


fsspec.register_implementation(StoreFileSystem.protocol, StoreFileSystem, clobber=True)
