"""The views of test-time augmentation that suit a detector and a target."""

from collections.abc import Callable, Mapping, Sequence

from hf_daod.inference.tta import Augmentation, allowed_views
from hf_daod.selection.constants import LARGEST_SIDE, LEAST_CONSISTENCY_WHEN_ENLARGED, SCALE_GAIN, SCALES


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


def suited_scales(consistencies: Mapping[float, float]) -> list[float]:
    """The best two if one is clearly ahead of 1. Otherwise 1, and those of its neighbours that aren't clearly behind.

    A small lead is no evidence: enlarged clutter gives false boxes that the mirror image repeats too.
    """
    if max(consistencies.values()) >= consistencies[1] + SCALE_GAIN:
        return list(consistencies)[:2]
    return [scale for scale in SCALES[:3] if consistencies.get(scale, -1) > consistencies[1] - SCALE_GAIN]


def bears_mosaics(consistencies: Mapping[float, float]) -> bool:
    """A detector that breaks down on a slightly enlarged image knows one layout, and mosaics would spoil it."""
    return consistencies.get(SCALES[2], 1) >= LEAST_CONSISTENCY_WHEN_ENLARGED * consistencies[1]


def _views(views: Sequence[tuple[float, bool]], mirror: bool) -> tuple[Augmentation, ...]:
    """Of four enlarged views, the first and the last give as good labels as all, in half the time."""
    views = views[::3] if Augmentation(*views[0]).is_enlarged else views
    return allowed_views([Augmentation(*view) for view in views], mirror)


def teaching_views(scales: Sequence[float], mirror: bool) -> tuple[Augmentation, ...]:
    """Up to four, of up to three scales."""
    first, second, last = scales[0], scales[:2][-1], scales[-1]
    return _views(((first, False), (first, True), (second, False), (last, True)), mirror)


def judging_views(scales: Sequence[float], mirror: bool) -> tuple[Augmentation, ...]:
    """None of them teaches. Each shifts objects against the backbone's stride, so its errors are partly its own."""
    first, second, last = ((scales[0] * scale) ** 0.5 for scale in (scales[0], scales[:2][-1], scales[-1]))
    return _views(((0.97 * first, True), (0.94 * first, False), (0.99 * second, True), (0.96 * last, False)), mirror)
