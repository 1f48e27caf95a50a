"""Choose one of Foggy Cityscapes' densities."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.data.filters import NothingKept

logger = logging.getLogger(__name__)

BENCHMARK_FOG = 0.02
_CITYSCAPES_IMAGE = re.compile(r"_leftImg8bit(?:_foggy_beta_(\d+(?:\.\d+)?))?\.\w+$")
_CITYSCAPES_MAP = re.compile(r"_(gtFine|gtCoarse|disparity|depth|leftImg8bit_transmittance)[^/]*$")


def fog_mask(paths: Sequence[str], fog: float | None, labels: bool, where: Path) -> np.ndarray:
    """Which images to keep so that each Cityscapes scene comes once. Other data is kept whole."""
    densities = np.array([_density(path) for path in paths])
    present = sorted(set(densities[densities >= 0].tolist()))
    if not present:
        if fog and not any("fog" in path.lower() for path in paths[:1]):
            logger.warning("%s isn't named like Foggy Cityscapes, so --fog %g chooses nothing in it.", where, fog)
        return np.ones(len(paths), bool)
    choices = ", ".join(f"{density:g}" for density in present)
    if fog is None:
        fog = _default_density(present, labels, f"{where} holds the fog densities {choices} (0 is clear)")
    if fog not in present:
        raise NothingKept(f"{where} has no images of fog density {fog:g}, only {choices} (0 is clear). Set --fog.")
    return (densities == fog) | np.isnan(densities)


def without_other_fog(paths: list[str], chosen: Iterable[str]) -> list[str]:
    """Without Cityscapes' masks and maps, and without its images at densities that none of the `chosen` has."""
    densities = list(map(_density, paths))
    if all(map(math.isnan, densities)):
        return paths
    taken = {density for density in map(_density, chosen) if density >= 0} or set(densities) - {-1}
    return [path for path, density in zip(paths, densities, strict=True) if math.isnan(density) or density in taken]


def _density(path: str) -> float:
    """0 for a clear Cityscapes image, -1 for its masks and maps, and NaN for any other image."""
    if match := _CITYSCAPES_IMAGE.search(path):
        return float(match[1] or 0)
    return -1 if _CITYSCAPES_MAP.search(path) else np.nan


def _default_density(present: list[float], labels: bool, situation: str) -> float:
    if len(present) == 1:
        return present[0]
    # Unlabelled, the folder is likely meant as the foggy target, and the clear images would adapt to nothing.
    if (0 in present and not labels) or not {0, BENCHMARK_FOG} & set(present):
        raise UserError(f"{situation}. Choose one with --fog.")
    density = 0 if 0 in present else BENCHMARK_FOG
    logger.warning("%s: taking %g. --fog chooses another.", situation, density)
    return density
