"""Time loading and augmenting beside a plain Pillow and torchvision pipeline: python -m benchmarks.loading

Both make DRU's three views at the papers' size, on one core. With --device cuda it also trains DRU from the files,
and tells how much of the time the GPU is busy.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision.transforms import v2

from benchmarks.machine import describe
from hf_daod.batches.loader import Draw, Loader
from hf_daod.batches.views import View
from hf_daod.data.opening import open_dataset
from hf_daod.models import runtime
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.recipe.demo.scenes import make_scene

KINDS = {"png": (2048, 1024), "jpg": (1280, 720)}


def write_frames(folder: Path, suffix: str, count: int) -> list[Path]:
    """Scenes with a camera's grain, so that the files are about as large as Cityscapes' and BDD100k's."""
    rng, paths = np.random.default_rng(0), [folder / f"{i}.{suffix}" for i in range(count)]

    def write(path: Path, rng: np.random.Generator) -> None:
        pixels = np.asarray(make_scene(rng, False).image.resize(KINDS[suffix]), np.int16)
        grain = rng.integers(-1, 2, (*pixels.shape[:2], 1))
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, compress_level=1)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, paths, rng.spawn(count)))
    return paths


def plain_views(paths: list[Path]) -> Iterator[tuple[torch.Tensor, ...]]:
    weak = v2.Compose([v2.RandomHorizontalFlip(), v2.Resize(800, max_size=1333)])
    blur = v2.Lambda(lambda image: image.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2))))
    strong = v2.Compose(
        [v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v2.RandomGrayscale(0.2), v2.RandomApply([blur])]
    )
    normalise = v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(Preprocessing.mean, Preprocessing.deviation)]
    )
    for path in itertools.cycle(paths):
        image = weak(Image.open(path).convert("RGB"))
        pixels = normalise(strong(image))
        keep = (torch.rand(1, 1, *(round(side / 64) for side in pixels.shape[1:])) > 0.5).float()
        yield normalise(image), pixels, pixels * torch.nn.functional.interpolate(keep, pixels.shape[1:])[0]


def our_views(folder: Path, batch_size: int = 1, device: str = "cpu", workers: int = 0) -> Iterator[Draw]:
    data, views = {"target": open_dataset(folder, labels=False)}, {"target": View(strong=True, mask_block=64)}
    return Loader(data, views, Preprocessing(), batch_size, (0,), torch.device(device), workers=workers).draws({})


def rate(views: Iterator[object], count: int) -> float:
    next(views)
    start = time.perf_counter()
    for _ in range(count):
        next(views)
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--images", type=int, default=40)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    runtime.keep_freed_memory()  # for both pipelines
    print(f"{describe(options.device)}\n\n{'images a second':<28}{'plain':>8}{'ours':>8}{'ratio':>8}")
    for suffix, (width, height) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = write_frames(Path(folder), suffix, 8)
            plain, ours = rate(plain_views(paths), options.images), rate(our_views(Path(folder)), options.images)
            title = f"{width} x {height} {suffix}, {paths[0].stat().st_size / 1e6:.2f} MB"
            print(f"{title:<28}{plain:>8.1f}{ours:>8.1f}{ours / plain:>7.1f}x")


if __name__ == "__main__":
    main()
