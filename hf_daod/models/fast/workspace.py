"""Memory for a detector's passes on a CPU, which spares their page faults without changing the allocator.

glibc maps a large tensor afresh, and unmaps it when it is freed, unless its heap has a gap that fits. `mallopt` stops
that, but only for good and for the whole process. So a workspace holds blocks of the heap, and frees them for a pass.
"""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hf_daod.models.runtime import has_glibc

_BLOCK_BYTES = 16 << 20  # glibc takes a size of up to 32 MiB from its heap, once it has seen that size freed
_BYTES_PER_PIXEL = 512  # of the input; room for a ResNet-50's maps. What no pass touches takes no memory.


def _give_back(blocks: list[np.ndarray]) -> None:
    blocks.clear()
    ctypes.CDLL(None).malloc_trim(0)


class Workspace:
    """For inputs of up to `pixels`. Its memory returns to the system when it is deleted."""

    def __init__(self, pixels: int) -> None:
        self._count = pixels * _BYTES_PER_PIXEL // _BLOCK_BYTES if has_glibc() else 0
        self._blocks: list[np.ndarray] = []
        if self._count:
            self._take()
            self._blocks.clear()  # these may have been mapped; the next come from the heap
            self._take()
            weakref.finalize(self, _give_back, self._blocks)

    def _take(self) -> None:
        blocks = [np.empty(_BLOCK_BYTES, np.uint8) for _ in range(self._count - len(self._blocks))]
        self._blocks[:] = sorted(self._blocks + blocks, key=lambda block: block.ctypes.data)

    @contextmanager
    def lent(self) -> Iterator[None]:
        del self._blocks[:-1]  # the highest stays, or the heap would shrink
        try:
            yield
        finally:
            self._take()
