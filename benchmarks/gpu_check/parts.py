"""What each part runs, the most telling first. A rehearsal runs the same programs on the CPU, at a tiny size."""

import shlex
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.gpu_check.folders import DATA, WORK
from benchmarks.gpu_check.installing import original_kernel_build


class Check(NamedTuple):
    title: str
    arguments: tuple[str, ...]  # of Python


def module(title: str, command: str) -> Check:
    return Check(title, ("-m", *shlex.split(command)))


def pytest(title: str, selection: str, rehearsal: bool) -> Check:
    return module(title, f"pytest -q --tb=short -p no:cacheprovider {'' if rehearsal else '--gpu'} {selection}")


def step_benchmark(title: str, batch_size: int, flags: str, rehearsal: bool) -> Check:
    size = "--device cpu --sizes demo --no_floor --rounds 1 --warm_up 1" if rehearsal else "--device cuda --sizes paper"
    return module(f"{title} at batch {batch_size}", f"benchmarks.step {size} --batch_size {batch_size} {flags}")


def original_kernel() -> Iterator[Check]:
    if command := original_kernel_build():
        yield Check("Compile the original kernel", command)


def tests(rehearsal: bool) -> Iterator[Check]:
    # Without a GPU, Triton's kernel is interpreted, and compiled for two architectures.
    yield pytest("The kernel", "tests/kernels/test_triton.py" if rehearsal else "tests/kernels -m gpu", rehearsal)
    yield pytest("Each family, and CUDA graphs", "tests/models/test_on_gpu.py", rehearsal)
    yield pytest("The replays of the released code", "tests/methods/test_replays.py", rehearsal)
    yield pytest("Short runs of the papers' presets", "tests/recipe/test_end_to_end.py -k presets_run", rehearsal)


def demo(rehearsal: bool) -> Iterator[Check]:
    selection = "tests/recipe/test_end_to_end.py -m 'slow and gpu' -s"
    yield pytest("The demo gains in bf16", f"{selection} --collect-only" if rehearsal else selection, rehearsal)
    if rehearsal:
        with tempfile.TemporaryDirectory() as output:
            yield module("Two steps on its scenes", f"hf_daod source_only --steps 2 --output {shlex.quote(output)}")


def step(rehearsal: bool) -> Iterator[Check]:
    yield from original_kernel()
    for batch_size in (2,) if rehearsal else (2, 8):
        yield step_benchmark("DRU's step beside the plain loops", batch_size, "--tasks dru", rehearsal)


def busy(rehearsal: bool) -> Iterator[Check]:
    flags = "--batch_sizes 2 --rehearse" if rehearsal else "--batch_sizes 2 8"
    yield module("The GPU's busy share and peak memory in a run of adapt", f"benchmarks.gpu_check.busy {flags}")


def run(rehearsal: bool) -> Iterator[Check]:
    flags = "--steps 2 --batch_size 2 --tiny" if rehearsal else "--steps 200 --batch_size 8"
    yield module("A whole run of adapt, from the command to the report", f"benchmarks.run --contestants adapt {flags}")
    yield step_benchmark("adapt's step beside its floor", 2 if rehearsal else 8, "--tasks adapt --kernels", rehearsal)


def attention(rehearsal: bool) -> Iterator[Check]:
    yield from original_kernel()
    size = "--image_size 64 96 --rounds 1" if rehearsal else "--device cuda --rounds 10"
    for dtype, batch_size in (("bf16", 8), ("fp32", 2)):
        flags = f"{size} --dtype {dtype} --batch_size {batch_size}"
        yield module(f"The kernel beside the others in {dtype}", f"benchmarks.attention {flags}")
    size = "--image_size 64 --rounds 1" if rehearsal else "--device cuda --batch_size 8"
    yield module("Each family's block beside stock's", f"benchmarks.attention_blocks {size}")


def variants(rehearsal: bool) -> Iterator[Check]:
    yield from original_kernel()
    yield step_benchmark("MRT's step", 8, "--tasks mrt --kernels" if rehearsal else "--tasks mrt", rehearsal)
    if not rehearsal:  # on a CPU, Inductor takes minutes at any size
        yield step_benchmark("DRU's step with torch.compile", 2, "--tasks dru --kernels --compile --no_floor", False)


def families(rehearsal: bool) -> Iterator[Check]:
    flags = "--families rf_detr --rounds 1" if rehearsal else "--device cuda --batch_size 8 --rounds 5"
    yield module("Each family beside stock transformers", f"benchmarks.families.speed {flags}")


def accuracy(rehearsal: bool) -> Iterator[Check]:
    cases = sorted(folder.parent.name for folder in DATA.glob("pairs/*/detector"))
    cases += ["blood"] if (DATA / "blood").exists() else []
    if cases:
        folders = {"--pairs": DATA / "pairs", "--blood": DATA / "blood", "--output": WORK / "accuracy"}
        paths = shlex.join(f"{flag}={folder}" for flag, folder in folders.items())
        # A cell has no tiny size, so a rehearsal runs none. The table in the docs has seeds 0 and 1.
        flags = (
            f"--cases {shlex.join(cases)} --rows adapt 'adapt with source' --seeds 2 3 4 --jobs {0 if rehearsal else 6}"
        )
        yield module("Accuracy with more seeds", f"benchmarks.accuracy {paths} {flags}")


PARTS: dict[str, Callable[[bool], Iterator[Check]]] = {
    part.__name__: part for part in (tests, demo, step, busy, run, attention, variants, families, accuracy)
}
