"""Where a stream's files lie: in a local folder, or in one commit of a Hub repository."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_daod.core.errors import UserError
from hf_daod.data.images import is_visible
from hf_daod.data.streams.fetching import fetch
from hf_daod.data.streams.paths import FIFTYONE_INDEX, walk

_REQUEST_BYTES = 16 << 20  # the most that a dropped connection can cost


class Store(ABC):
    """Files that any thread can read at any offset."""

    name: str  # safe to publish
    location: str  # for messages
    commit: str | None  # None on disk
    sizes: dict[str, int]  # bytes by path, in order, without hidden files

    @abstractmethod
    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        """A slice of a file, cut at its end."""

    def image(self, path: str) -> Path | Callable[[], bytes]:
        """A file as `Record.image` takes it, unread."""
        return partial(self.read, path)

    def open(self, path: str) -> "RangeFile":
        return RangeFile(self, path)

    def where(self, path: str) -> str:
        return f"{path} in {self.location}"


class LocalStore(Store):
    def __init__(self, location: Path) -> None:
        if location.name == FIFTYONE_INDEX:
            location = location.parent
        self.name, self.location, self.commit = Path(os.path.abspath(location)).name, str(location), None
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


class HubStore(Store):
    def __init__(self, address: str, revision: str | None) -> None:
        self.name, self.location = _repo_of(address), address
        api = f"{constants.ENDPOINT}/api/datasets/{self.name}"
        query = "expand=sha&expand=gated"
        info = fetch(f"{api}/revision/{quote(revision or 'main', safe='')}?{query}", self.name).json()
        self.commit = info["sha"]
        if info["gated"]:  # Anyone may list a gated repository: the refusal would come only with the first image.
            fetch(f"{api}/auth-check", self.name)
        sizes: dict[str, int] = {}
        page = f"{api}/tree/{self.commit}?recursive=true"
        while page:
            response = fetch(page, self.name)
            sizes |= {entry["path"]: entry["size"] for entry in response.json() if entry["type"] == "file"}
            page = response.links.get("next", {}).get("url")
        self.sizes = {path: sizes[path] for path in sorted(sizes) if is_visible(path)}

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.sizes[path] if stop is None else min(stop, self.sizes[path])
        starts = range(start, stop, _REQUEST_BYTES)
        return b"".join(self._request(path, first, min(first + _REQUEST_BYTES, stop)) for first in starts)

    def _request(self, path: str, start: int, stop: int) -> bytes:
        url = hf_hub_url(self.name, path, repo_type="dataset", revision=self.commit)
        content = fetch(url, self.name, {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}).content
        if len(content) != stop - start:
            raise UserError(
                f"{constants.ENDPOINT} sent {len(content)} bytes of {self.where(path)} when asked for {stop - start}. "
                "Streaming needs a server, and any proxy before it, to honour Range requests."
            )
        return content


class RangeFile(io.RawIOBase):
    """A file of a store, for pyarrow, zipfile and tarfile. Each read is a request."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path, self._position = store, path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._store.sizes[self._path])[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = self._store.read(self._path, self._position, None if size < 0 else self._position + size)
        self._position += len(content)
        return content

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def _repo_of(address: str) -> str:
    repo = address.removeprefix("hf://datasets/").rstrip("/")
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UserError(
            f"{address} is not a dataset's address. Write hf://datasets/ORG/NAME; "
            "`revision`, `subset` and `split` choose a part of it."
        ) from error
    return repo
