"""Keep what was downloaded on disk, within a size that holds across processes and kills."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress

import xxhash
from filelock import FileLock

from hf_daod.core.errors import UserError
from hf_daod.data.files.cache import cache_folder

logger = logging.getLogger(__name__)

SIZE_VARIABLE, DEFAULT_GB = "HF_DAOD_CACHE_GB", 10
_DISK_BLOCK = 4096  # bytes
_CHECKSUM = 8  # bytes before an entry's content: a power cut can leave a file with the right name and length
_KEPT_SHARE = 0.9  # of the limit after an eviction, which lists the folder and so should be rare


class DownloadCache:
    """An entry is a file, and the least recently used go first. Only their owner can read them."""

    def __init__(self) -> None:
        size = os.environ.get(SIZE_VARIABLE) or DEFAULT_GB
        try:
            self._limit = int(float(size) * 1e9)
        except (ValueError, OverflowError):
            raise UserError(f"{SIZE_VARIABLE} is '{size}'. Give gigabytes, such as 2.5, or 0 for no cache.") from None
        self._folder = cache_folder() / "downloads"
        self._lock = FileLock(self._folder / ".lock", timeout=10, mode=0o600)

    def get(self, key: str, download: Callable[[], bytes]) -> bytes:
        """What `download()` gives, which must never change for this key."""
        entry = f"{self._folder}/{xxhash.xxh3_128_hexdigest(key.encode())}"
        with suppress(OSError), open(entry, "rb", buffering=0) as file:
            checksum, content = file.read(_CHECKSUM), file.read()
            if checksum == xxhash.xxh3_64_digest(content):
                with suppress(OSError):  # the disk may be read-only
                    os.utime(entry)
                return content
        content = download()
        if (size := _on_disk(_CHECKSUM + len(content))) <= self._limit:
            try:
                self._put(entry, content, size)
            except OSError as error:
                logger.warning("Can't cache downloads in %s: %s. HF_DAOD_CACHE names another.", self._folder, error)
                self._limit = 0
        return content

    def _put(self, entry: str, content: bytes, size: int) -> None:
        if not self._folder.is_dir():
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._lock:
            # The count rises before the entry is written, so a kill leaves it too high and never too low.
            with open(f"{self._folder}/.used", "r+b", buffering=0, opener=_private) as count:
                used = int.from_bytes(count.read() or b"\xff" * 8) + size
                count.seek(0)
                count.write((self._evict(size) + size if used > self._limit else used).to_bytes(8))
            with open(draft := f"{self._folder}/draft", "wb", opener=_private) as file:
                file.writelines([xxhash.xxh3_64_digest(content), content])
            os.replace(draft, entry)

    def _evict(self, needed: int) -> int:
        """Make room, and give the bytes that are left in use."""
        entries = [(entry.stat(), entry) for entry in os.scandir(self._folder) if not entry.name.startswith(".")]
        used = sum(_on_disk(status.st_size) for status, _ in entries)
        goal = max(0, _KEPT_SHARE * self._limit - needed) if used + needed > self._limit else used
        for status, entry in sorted(entries, key=lambda found: found[0].st_mtime_ns):
            if used > goal:
                os.unlink(entry)
                used -= _on_disk(status.st_size)
        return used


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
