"""Compile the kernels for each size, and keep them on disk between runs."""

import functools
import hashlib
import zlib
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from hf_daod_kernels.cpu.backward import backward_task
from hf_daod_kernels.cpu.forward import forward_task
from hf_daod_kernels.cpu.job import TASK_COUNTER, THREAD_COUNTER, Job, Variant
from hf_daod_kernels.cpu.memory import load_record, take_ticket
from hf_daod_kernels.cpu.sampling import Lanes
from hf_daod_kernels.cpu.vectors import zeros


@functools.cache
def build_digest() -> str:
    """Tells apart machine code from other sources or for another CPU."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    target = (binding.get_host_cpu_name(), numba.config.CPU_NAME, numba.config.CPU_FEATURES)
    return hashlib.sha256(sources + repr(target).encode()).hexdigest()[:12]


def compile_cached(worker: Any, name: str, variant: object) -> Any:
    """A C function of a job's address."""
    # Numba names its cache files after the function and watches only this source file. With one name for each
    # kernel, processes that compile at once cannot mix up their entries, and no edit leaves one stale.
    worker.__qualname__ = f"{name}_{zlib.crc32(repr(variant).encode()):08x}_{build_digest()}"
    compile_function = functools.partial(numba.cfunc, "void(int64)", error_model="numpy")
    try:
        return compile_function(cache=True)(worker)
    except (OSError, RuntimeError):  # nowhere to write a cache
        return compile_function(cache=False)(worker)


@functools.cache
def compile_worker(variant: Variant, backward: bool) -> Any:
    """Each thread calls it, and takes tasks until none is left."""
    channels, levels, points, real = variant
    samples = levels * points

    # Numba's cache key holds the closure's variables, so they are plain numbers and strings.
    def worker(address: int) -> None:
        job = load_record(Job, address)
        lanes = Lanes(zeros(real, channels), zeros(real, levels), zeros(real, samples), zeros("int64", samples))
        thread = take_ticket(address, THREAD_COUNTER)
        while True:
            task = take_ticket(address, TASK_COUNTER)
            if task >= job.batch * job.heads * job.parts:
                return
            plane, part = divmod(task, job.parts)
            if backward:
                backward_task(job, lanes, thread, plane // job.heads, plane % job.heads)
            else:
                forward_task(job, lanes, thread, plane // job.heads, plane % job.heads, part)

    return compile_cached(worker, "backward" if backward else "forward", variant)
