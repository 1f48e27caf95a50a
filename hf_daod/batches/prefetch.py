"""Runs groups of jobs ahead of their use, in order and in bounded memory."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Tag = TypeVar("Tag")
Result = TypeVar("Result")


def prefetched(
    groups: Iterable[tuple[Tag, Sequence[Callable[[], Result]]]], workers: int, ahead: int = 3
) -> Generator[tuple[Tag, list[Result]], None, None]:
    """Yield each group's tag and results. With workers, `groups` too is read in a thread: it may wait on a network."""
    if not workers:
        yield from ((tag, [job() for job in jobs]) for tag, jobs in groups)
        return
    pool = ThreadPoolExecutor(workers)
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room = threading.Semaphore(ahead)

    def submit_all() -> None:
        try:
            for tag, jobs in groups:
                ready.put((tag, [pool.submit(job) for job in jobs]))  # raises once the pool is shut down
                room.acquire()
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=submit_all, daemon=True).start()
    try:
        while (group := ready.get()) is not None:
            if isinstance(group, BaseException):
                raise group
            room.release()
            yield group[0], [future.result() for future in group[1]]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        room.release()
