"""Work on many items that the processes share, and that is saved as it goes.

Every process makes the same calls with the same items, and gets all results. An item's batch follows from its place
alone, so neither a stop nor the number of processes changes it. Only the main process opens the file.
"""

import json
import sqlite3
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from hf_daod import distributed
from hf_daod.core.errors import UserError
from hf_daod.core.files import explaining_writes
from hf_daod.core.grouping import batched
from hf_daod.core.interrupts import is_orphaned, stop_now
from hf_daod.core.progress import progress

T = TypeVar("T")
ONLY = "only"  # the key of a job that has one result
_TABLE = "CREATE TABLE IF NOT EXISTS results (job TEXT, key BLOB, value BLOB, UNIQUE (job, key))"
_RESULTS_AT_A_TIME = 10_000  # that are sent to the other processes
_SECONDS_FOR_A_LOCK = 120  # where runs share a file


@dataclass(frozen=True)
class Job(Generic[T]):
    name: str  # all that a result depends on, besides its item's key
    work: Callable[[list[T]], Iterable[bytes]]  # a result for each item of a batch
    title: str  # for the user
    batch_size: int = 8  # at most a minute's work on a CPU

    def on(self, items: Mapping[int, tuple[str, T]]) -> dict[int, bytes]:
        """By place."""
        return dict(zip(items, self.work([item for _, item in items.values()]), strict=True)) if items else {}


@dataclass(frozen=True)
class SharedWork:
    path: Path

    @classmethod
    def open(cls, path: Path, about: Any) -> "SharedWork":
        """`about` is plain JSON, and has what all results depend on. Those of another are dropped."""
        return distributed.on_main(partial(cls(path).begun, about))

    def begun(self, about: Any) -> "SharedWork":
        """`open`, on the main process."""
        heading = json.dumps(about, sort_keys=True)
        if not self._read("about", [heading]):
            self.remove()
            self.write("about", {heading: b""})
        return self

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with explaining_writes(self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with closing(sqlite3.connect(self.path, _SECONDS_FOR_A_LOCK)) as database, database:
                    database.execute(_TABLE)
                    yield database
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"{self.path} is damaged, or no file of a run's ({error}). If it is one, delete it: it is made again."
            ) from error

    def _read(self, job: str, keys: Sequence[str]) -> dict[int, bytes]:
        """By their places among the keys."""
        with self._transaction() as database:
            query = "SELECT value FROM results WHERE job = ? AND key = ?"
            return {
                at: value for at, key in enumerate(keys) for (value,) in database.execute(query, (job, _stored(key)))
            }

    def _page(self, job: str, after: bytes) -> list[tuple[bytes, bytes]]:
        with self._transaction() as database:
            query = "SELECT key, value FROM results WHERE job = ? AND key > ? ORDER BY key LIMIT ?"
            return database.execute(query, (job, after, _RESULTS_AT_A_TIME)).fetchall()

    def write(self, job: str, results: Mapping[str, bytes]) -> None:
        """On the main process."""
        with self._transaction() as database:
            rows = ((job, _stored(key), value) for key, value in results.items())
            database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)

    def results(self, job: Job[T], items: Iterable[tuple[str, T]], total: int | None) -> Iterator[bytes]:
        """For each key and item, in their order. It must be read to its end."""
        size, rank, done = job.batch_size, distributed.rank(), 0
        with progress(job.title, total) as show:
            for turn in batched(items, size * distributed.world_size()):
                # Results travel by their places, since keys from computed values may differ between processes.
                keys = [key for key, _ in turn]
                found = distributed.on_main(partial(self._read, job.name, keys))
                if len(found) < len(turn):
                    own = {at: turn[at] for at in range(len(turn))[rank * size : (rank + 1) * size] if at not in found}
                    new = dict(ChainMap(*distributed.on_each(partial(job.on, own))))
                    distributed.on_main(partial(self.write, job.name, {keys[at]: value for at, value in new.items()}))
                    found |= new
                if is_orphaned():
                    stop_now()
                if (done := done + len(turn)) != total:
                    show(done)
                yield from (found[at] for at in range(len(turn)))

    def once(self, name: str, work: Callable[[], bytes]) -> bytes:
        (result,) = self.results(Job(name, lambda _: [work()], name), [(ONLY, None)], 1)
        return result

    def cover(self, job: Job[T], items: Iterable[tuple[str, T]], total: int | None, extent: Any) -> None:
        """Work through the items, but don't even read them if that was done to this `extent`, which is plain JSON."""
        mark = f"{job.name}, to {json.dumps(extent, sort_keys=True)}"
        if not distributed.on_main(partial(self._read, mark, [ONLY])):
            for _ in self.results(job, items, total):
                pass
            distributed.on_main(partial(self.write, mark, {ONLY: b""}))

    def saved(self, job: str) -> Iterator[tuple[str, bytes]]:
        """All keys and results of a job."""
        after = b""
        while page := distributed.on_main(partial(self._page, job, after)):
            yield from ((key.decode(errors="surrogatepass"), value) for key, value in page)
            after = page[-1][0]


def _stored(key: str) -> bytes:
    """A file's name may not be valid text."""
    return key.encode(errors="surrogatepass")
