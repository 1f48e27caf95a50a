"""MRT's dynamic thresholds: each class's follows the student's confidence on source objects."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from hf_daod.core.errors import require
from hf_daod.core.structures import Predictions
from hf_daod.models.losses.matching import Matches
from hf_daod.runs.plan import Scale


@dataclass(frozen=True)
class ThresholdConfig:
    """Dynamic thresholds by class."""

    switches = ("dynamic",)

    dynamic: bool = True
    """Move each class's threshold with the student's confidence on source images."""
    gain: float = 0.5
    """a, in δ ← 0.9·δ + 0.1·a·√confidence."""
    floor: float = 0.25
    """The lowest threshold."""
    ceiling: float = 0.45
    """δmax, the highest threshold."""
    every: int | None = None
    """Steps between updates. By default an epoch, or a twentieth of a shorter run."""

    def __post_init__(self) -> None:
        require(0 <= self.floor <= self.ceiling <= 1, "thresholds.ceiling", "between --thresholds.floor and 1")
        require(self.every is None or self.every > 0, "thresholds.every", "positive")

    def resolved(self, scale: Scale) -> "ThresholdConfig":
        short = max(10, scale.steps // 20)
        return replace(self, every=self.every or min(scale.epoch or short, short))


def matched_confidence(predictions: Predictions, matches: Matches) -> Tensor:
    """(2 · classes): the last layer's matched queries by predicted class, as sums of probability and then counts."""
    layers, _, _, classes = predictions.logits.shape
    scores, labels = predictions.logits.detach()[-1, matches.image, matches.query].sigmoid().max(-1)
    chosen = nn.functional.one_hot(labels, classes) * (matches.layer == layers - 1)[:, None]
    return torch.cat([(chosen * scores[:, None]).sum(0), chosen.sum(0)])


class DynamicThresholds(nn.Module):
    def __init__(self, classes: int, start: float, config: ThresholdConfig) -> None:
        super().__init__()
        self.config = config
        self.values = nn.Buffer(torch.full((classes,), start))
        self.seen = nn.Buffer(torch.zeros(2, classes))  # `matched_confidence`, summed since the last update

    def observe(self, confidence: Tensor) -> None:
        self.seen.add_(confidence.view_as(self.seen).to(self.seen))

    @property
    def mean_confidence(self) -> Tensor:
        return self.seen[0] / self.seen[1].clamp(min=1)

    def update(self) -> None:
        moved = 0.9 * self.values + 0.1 * self.config.gain * self.mean_confidence.sqrt()
        self.values.copy_(moved.clamp(self.config.floor, self.config.ceiling))
        self.seen.zero_()
