"""Samples to batches, on the device."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from hf_daod.batches.views import Sample
from hf_daod.core.structures import Images, Size, SourceBatch, TargetBatch, Targets
from hf_daod.models.preprocessing import Preprocessing


class LazyImages(Images):
    """Its pixels are computed when first read. A student that learns on mosaics never reads the strong view."""

    def __init__(self, pixels: Callable[[], Tensor] | Tensor, sizes: tuple[Size, ...]) -> None:
        """`dataclasses.replace` gives finished pixels."""
        vars(self).update({"_compute" if callable(pixels) else "pixels": pixels, "sizes": sizes})

    @cached_property
    def pixels(self) -> Tensor:  # type: ignore[override]
        return vars(self).pop("_compute")()


def to_unit(pixels: Tensor, device: torch.device) -> Tensor:
    """uint8 on the host to floats from 0 to 1 on the device."""
    return pixels.to(device, non_blocking=True) / 255


def normalise(images: Sequence[Tensor], preprocessing: Preprocessing, canvas: Size | None = None) -> Images:
    """Put images from 0 to 1 on one canvas, by default the smallest that holds them."""
    sizes = tuple((image.shape[1], image.shape[2]) for image in images)
    canvas = canvas or (max(h for h, _ in sizes), max(w for _, w in sizes))
    device = images[0].device
    statistics = torch.tensor([preprocessing.mean, preprocessing.deviation]).to(device, non_blocking=True)
    mean, deviation = statistics[..., None, None]
    if all(size == canvas for size in sizes):
        stacked = torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
        return Images(stacked.sub_(mean).div_(deviation), sizes)
    pixels = torch.zeros(len(images), *canvas, 3, device=device).permute(0, 3, 1, 2)
    for slot, image, (height, width) in zip(pixels, images, sizes, strict=True):
        slot[:, :height, :width] = (image - mean).div_(deviation)
    return Images(pixels, sizes)


def mask_blocks(images: Images, keep: Sequence[Tensor], block: int) -> Images:
    """Zero each image's square blocks, except where its (rows, columns) grid in `keep` is true."""
    pixels = images.pixels.clone()
    for slot, grid, (height, width) in zip(pixels, keep, images.sizes, strict=True):
        rows, columns = (torch.arange(side, device=slot.device) // block for side in (height, width))
        slot[:, :height, :width] *= grid.to(slot.device, non_blocking=True)[rows][:, columns]
    return Images(pixels, images.sizes)


def _strong(samples: Sequence[Sample], images: Sequence[Tensor]) -> list[Tensor]:
    return [
        s.photometry.apply(image.contiguous()) if s.photometry else image
        for s, image in zip(samples, images, strict=True)
    ]


def source_batch(
    samples: Sequence[Sample], preprocessing: Preprocessing, canvas: Size, device: torch.device
) -> SourceBatch:
    images = _strong(samples, [to_unit(sample.pixels, device) for sample in samples])
    return SourceBatch(normalise(images, preprocessing, canvas), Targets.of([s.objects for s in samples]).to(device))


def target_batch(
    samples: Sequence[Sample], preprocessing: Preprocessing, canvas: Size, device: torch.device, block: int | None
) -> TargetBatch:
    images = [to_unit(sample.pixels, device) for sample in samples]
    weak = normalise(images, preprocessing, canvas)
    strong = LazyImages(lambda: normalise(_strong(samples, images), preprocessing, canvas).pixels, weak.sizes)
    keep = [sample.keep for sample in samples if sample.keep is not None]
    masked = None if block is None else mask_blocks(strong, keep, block)
    seeds, external, pixels, mirrored = zip(*((s.seed, s.objects, s.pixels, s.mirrored) for s in samples), strict=True)
    return TargetBatch(weak, strong, masked, seeds, external, pixels, mirrored)
