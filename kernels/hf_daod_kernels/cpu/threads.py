"""Run a C function on torch's own threads.

A second pool, such as Numba's, would compete for the cores with torch's workers, which spin after each operation.
"""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


@functools.cache
def openmp_parallel() -> Any:
    """The entry point of the OpenMP runtime that torch is linked to, or None if it shows none."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def run_on_threads(worker: Any, argument: int, threads: int) -> None:
    """Call the compiled `worker(argument)` on up to `threads` threads at once, without the GIL, and wait for all."""
    if threads == 1:
        worker.ctypes(argument)
    elif parallel := openmp_parallel():
        parallel(worker.address, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(worker.ctypes, [argument] * threads))
