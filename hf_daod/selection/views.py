"""The views of test-time augmentation that suit a detector and a target."""

from collections.abc import Callable, Mapping, Sequence

from hf_daod.inference.tta import Augmentation, allowed_views
from hf_daod.selection.constants import LARGEST_SIDE, LEAST_CONSISTENCY_WHEN_ENLARGED, SCALES


def try_scales(consistency: Callable[[float], float], short_side: int) -> dict[float, float]:
    """Each scale's consistency, the best first. Enlarging helps it where it helps to find small objects."""
    values: dict[float, float] = {}
    for scale in SCALES:
        if scale > 1 and scale * short_side > LARGEST_SIDE:
            break
        values[scale] = float(consistency(scale))
        if scale > 1 and values[scale] < max(values.values()):
            break
    return dict(sorted(values.items(), key=lambda item: -item[1]))


def bears_mosaics(consistencies: Mapping[float, float]) -> bool:
    """A detector that breaks down on a slightly enlarged image knows one layout, and mosaics would spoil it."""
    return consistencies.get(SCALES[2], 1) >= LEAST_CONSISTENCY_WHEN_ENLARGED * consistencies[1]


def teaching_views(scales: Sequence[float], mirror: bool) -> tuple[Augmentation, ...]:
    return allowed_views([Augmentation(scale, mirrored) for scale in scales for mirrored in (False, True)], mirror)


def judging_views(scales: Sequence[float], mirror: bool) -> tuple[Augmentation, ...]:
    """None of them teaches. Each shifts objects against the backbone's stride, so its errors are partly its own."""
    best, between = scales[0], (scales[0] * scales[-1]) ** 0.5
    views = ((0.97 * best, True), (0.94 * best, False), (0.99 * between, True), (0.96 * between, False))
    return allowed_views([Augmentation(*view) for view in views], mirror)
