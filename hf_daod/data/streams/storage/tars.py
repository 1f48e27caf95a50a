"""A tar archive whose headers are checked as they are read. `tarfile` takes a damaged one for the archive's end."""

import io
import tarfile
from tarfile import BLOCKSIZE


class CheckedTar(io.BufferedReader):
    """For a reader that goes from the start in whole blocks, as `tarfile` does in a stream. Nothing is read twice."""

    _header: int | None = 0  # the offset of the next one, or None behind the last

    def read(self, size: int | None = -1) -> bytes:
        start, content = self.tell(), super().read(size)
        while self._header is not None and start <= self._header <= start + len(content) - BLOCKSIZE:
            place = self._header - start
            self._header = self._following(self._header, content[place : place + 2 * BLOCKSIZE])
        return content

    def _following(self, offset: int, blocks: bytes) -> int | None:
        """From the header's block, and the next if that has been read."""
        try:
            member = tarfile.TarInfo.frombuf(blocks[:BLOCKSIZE], "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            if any((blocks + self.peek(BLOCKSIZE))[: 2 * BLOCKSIZE]):  # the end is two blocks of zeros
                raise tarfile.ReadError(f"the header at byte {offset:,} is damaged") from None
            return None
        is_empty = member.isdir() or member.islnk() or member.issym() or member.isdev()  # whatever size it states
        return offset + BLOCKSIZE * (1 if is_empty else 1 + -(-member.size // BLOCKSIZE))
