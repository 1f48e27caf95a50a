"""The members of zip archives as a store: one request a member, and none for the rest of the archive."""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence

from hf_daod.core.errors import UserError
from hf_daod.data.images.decoding import UnreadableImage, is_image_name, is_visible
from hf_daod.data.streams.storage.stores import Store

_HEADER = struct.Struct("<26xHH")  # a member's local header, which ends with the lengths of its name and extra field
_ENCRYPTED = 1  # a flag bit


class ZipStore(Store):
    """With `prefixed`, a member's path starts with its archive's, which keeps equal names apart."""

    def __init__(self, outer: Store, archives: Sequence[str], prefixed: bool) -> None:
        self.name, self.location, self.commit = outer.name, outer.location, outer.commit
        self._outer = outer
        self._members: dict[str, tuple[str, zipfile.ZipInfo, int]] = {}  # archive, entry, offset of the member's end
        for archive in archives:
            try:
                directory = zipfile.ZipFile(outer.open(archive))
            except zipfile.BadZipFile as error:
                raise UserError(f"{outer.where(archive)} is no whole zip archive ({error}). Replace it.") from error
            entries = sorted(directory.infolist(), key=lambda entry: entry.header_offset)
            ends = [entry.header_offset for entry in entries[1:]] + [directory.start_dir]
            for entry, end in zip(entries, ends, strict=False):
                if entry.flag_bits & _ENCRYPTED:
                    raise UserError(f"{outer.where(archive)} needs a password. Unpack it and give the folder.")
                path = entry.filename.replace("\\", "/")
                if not path.endswith("/") and is_visible(path):
                    self._members[f"{archive}/{path}" if prefixed else path] = (archive, entry, end)
        self.sizes = {path: self._members[path][1].file_size for path in sorted(self._members)}

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        # ZipFile.open would make three requests, and under a lock that stalls the other threads.
        archive, entry, end = self._members[path]
        packed = io.BytesIO(self._outer.read(archive, entry.header_offset, end))
        try:
            packed.seek(sum(_HEADER.unpack(packed.read(_HEADER.size))), io.SEEK_CUR)
            return zipfile.ZipExtFile(packed, "r", entry).read()[start:stop]
        except NotImplementedError as error:
            raise UserError(f"Can't unpack {self.where(path)}: {error}. Unpack the archive yourself.") from error
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError) as error:
            kind = UnreadableImage if is_image_name(path) else UserError
            raise kind(f"Can't unpack {self.where(path)}: {error}. Replace the archive.") from error
