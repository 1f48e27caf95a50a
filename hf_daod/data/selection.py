"""Choose the images of a split: by fog density and by attributes."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.data.filters import same_value
from hf_daod.data.listing import Listing
from hf_daod.data.tree import Tree, stem_of

logger = logging.getLogger(__name__)

BENCHMARK_FOG = 0.02
_CITYSCAPES_IMAGE = re.compile(r"_leftImg8bit(?:_foggy_beta_(\d+(?:\.\d+)?))?\.\w+$")
_CITYSCAPES_MAP = re.compile(r"_(gtFine|gtCoarse|disparity|depth|leftImg8bit_transmittance)[^/]*$")


class NothingKept(UserError):
    """A split has no images, or none with the wanted fog or attributes."""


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


def filter_mask(listing: Listing, conditions: dict[str, str], tree: Tree) -> np.ndarray:
    """Which images meet all conditions.

    Where the labels lack an attribute, names may state its value: `bdd100k_daytime_train.json`, or a folder `daytime`.
    """
    wanted = np.ones(len(listing.paths), bool)
    for name, value in conditions.items():
        column = next((values for key, values in listing.attributes.items() if same_value(key, name)), None)
        if column is None:
            meets = _named_so(listing, value, tree)
            known = f" It has: {', '.join(listing.attributes)}." if listing.attributes else ""
            reason = (
                f"its labels have no attribute '{name}', and no label file or folder has '{value}' in its name.{known} "
                "Give data that has the attribute, or clear the filter with an empty value"
            )
        else:
            values = np.unique(column).tolist()
            meets = np.isin(column, [found for found in values if same_value(found, value)])
            reason = f"the values of {name} are {', '.join(filter(None, values[:20]))}"
        if not meets.any():
            raise NothingKept(f"--filter {name}={value} keeps no image of {tree.location}: {reason}.")
        if column is None:
            logger.info("%s has no attribute '%s': going by the word '%s' in its names.", tree.root.name, name, value)
        wanted &= meets
    if not wanted.any():
        text = ",".join(map("=".join, conditions.items()))
        raise NothingKept(f"--filter {text} keeps no image of {tree.location}: none meets all conditions. Drop one.")
    return wanted


def names_value(name: str, value: str) -> bool:
    """Whether a file's or folder's name has the value among its words."""
    return _as_words(value) in _as_words(name)


def _as_words(text: str) -> str:
    return " {} ".format(re.sub(r"[\W_]+", " ", text.casefold()))


def _named_so(listing: Listing, value: str, tree: Tree) -> np.ndarray:
    if names_value(stem_of(listing.label_file), value):
        return np.ones(len(listing.paths), bool)
    inside = np.array([names_value("/".join(tree.folders_of(path)), value) for path in listing.paths])
    return inside if inside.any() else np.full(len(inside), names_value(tree.root.name, value))
