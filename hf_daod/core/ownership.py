"""Two questions before anything is written: is this file ours, and does this place lie in an input?"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from hf_daod.core.files import file_digest, write_text


@dataclass(frozen=True)
class Ledger:
    """A file with a digest of all that a command ever wrote. It has no paths, so it holds for a copied folder too.

    Enter a file before it takes its place. Then a killed command never takes its own file for the user's.
    """

    path: Path
    digest: Callable[[Path], str] = file_digest

    def _entries(self) -> set[str]:
        return set(self.path.read_text("latin-1").split()) if self.path.is_file() else set()

    def enter(self, files: Iterable[Path]) -> None:
        write_text(self.path, "\n".join(sorted(self._entries() | set(map(self.digest, files)))))

    def is_ours(self, path: Path) -> bool:
        """Whether it is still as it was written. A link is the user's, whatever it leads to."""
        try:
            return not path.is_symlink() and bool(entries := self._entries()) and self.digest(path) in entries
        except OSError:
            return False

    def is_users(self, path: Path) -> bool:
        return os.path.lexists(path) and not self.is_ours(path)


def place_around(path: str | Path, places: Iterable[str | Path]) -> Path | None:
    """The first of `places` that is or holds `path`, under whatever spelling or link. `path` need not exist."""
    whole = Path(path).expanduser().resolve()
    above = [each for each in (whole, *whole.parents) if each.exists()]
    existing = filter(os.path.exists, (Path(place).expanduser() for place in places))
    return next((place for place in existing if any(map(place.samefile, above))), None)
