"""The strong view's changes of colour and sharpness. They are drawn by the loader and applied on the device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF


def _shift_hue(image: Tensor, turns: float) -> Tensor:
    """torchvision's `adjust_hue` in a fifth of the passes: a hue shift keeps each pixel's largest and least channel."""
    red, green, blue = image
    high = torch.maximum(torch.maximum(red, green), blue)
    spread = high - torch.minimum(torch.minimum(red, green), blue)
    # The hue in sixths of a turn, times the spread.
    hue = torch.where(
        high == red, green - blue, torch.where(high == green, blue - red + 2 * spread, red - green + 4 * spread)
    )
    hue = hue.div_(spread.clamp(min=1e-12)).div_(6)
    # Each channel falls from `high` as the hue moves away from its own: not within a sixth, fully past a third.
    away = torch.stack([hue + (turns - own) for own in (0, 1 / 3, 2 / 3)])
    return high - away.sub_(away.round()).abs_().mul_(6).sub_(1).clamp_(0, 1).mul_(spread)


_JITTERS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, _shift_hue)


def _blur(image: Tensor, sigma: float) -> Tensor:
    """A Gaussian cut at three deviations, one axis at a time."""
    radius = math.ceil(3 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    blurred = F.pad(image, (radius,) * 4, mode="replicate")
    for axis in (1, 2):
        source, length = blurred, image.shape[axis]
        blurred = torch.zeros_like(source.narrow(axis, 0, length))
        for offset, tap in enumerate((taps / taps.sum()).tolist()):
            blurred.add_(source.narrow(axis, offset, length), alpha=tap)
    return blurred


@dataclass(frozen=True)
class Photometry:
    jitters: tuple[tuple[int, float], ...]  # in order: which of brightness, contrast, saturation and hue, and how much
    grey: bool
    blur: float | None  # deviation in pixels

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Photometry":
        amounts = [*rng.uniform(0.6, 1.4, 3), rng.uniform(-0.1, 0.1)]
        jitters = tuple((int(i), float(amounts[i])) for i in rng.permutation(4)) if rng.random() < 0.8 else ()
        return cls(jitters, rng.random() < 0.2, rng.uniform(0.1, 2.0) if rng.random() < 0.5 else None)

    def apply(self, image: Tensor) -> Tensor:
        """`image` is (3, height, width), from 0 to 1."""
        for which, amount in self.jitters:
            image = _JITTERS[which](image, amount)
        if self.grey:
            image = TF.rgb_to_grayscale(image)
        return (image if self.blur is None else _blur(image, self.blur)).expand(3, -1, -1)
