"""The filter on images' attributes, as in `timeofday=daytime,weather=clear`: on a listing, or on a stream's rows."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.data.files.tree import Tree, stem_of
from hf_daod.data.listings.listing import Listing

logger = logging.getLogger(__name__)

_MOST_VALUES_SHOWN = 12


class NothingKept(UserError):
    """A split has no images, or none with the wanted fog or attributes."""


def parse_filter(text: str | None) -> dict[str, str]:
    """The value that each attribute must have. No text gives no conditions."""
    conditions: dict[str, str] = {}
    for condition in text.split(",") if text else ():
        key, _, value = (part.strip() for part in condition.partition("="))
        if not key or not value or value.startswith("="):
            raise UserError(f"--filter '{text}': write each condition as NAME=VALUE, as in timeofday=daytime.")
        if conditions.setdefault(key, value) != value:
            raise UserError(f"--filter '{text}' gives {key} two values, and no image has both. Keep one.")
    return conditions


def _same_value(found: object, wanted: str) -> bool:
    """Whether an attribute has the value that a condition names. Letter case doesn't count."""
    return str(found).casefold() == wanted.casefold()


def filter_mask(listing: Listing, conditions: dict[str, str], tree: Tree) -> np.ndarray:
    """Which images meet all conditions.

    Where the labels lack an attribute, names may state its value: `bdd100k_daytime_train.json`, or a folder `daytime`.
    """
    wanted = np.ones(len(listing.paths), bool)
    for name, value in conditions.items():
        column = next((values for key, values in listing.attributes.items() if _same_value(key, name)), None)
        if column is None:
            meets = _named_so(listing, value, tree)
            known = f" It has: {', '.join(listing.attributes)}." if listing.attributes else ""
            reason = (
                f"its labels have no attribute '{name}', and no label file or folder has '{value}' in its name.{known} "
                "Give data that has the attribute, or clear the filter with an empty value"
            )
        else:
            values = np.unique(column).tolist()
            meets = np.isin(column, [found for found in values if _same_value(found, value)])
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


class RowFilter:
    """Judges a row at a time, and remembers what it saw for the case that nothing passes."""

    def __init__(self, text: str | None) -> None:
        self._text = text
        self.conditions = parse_filter(text)
        self._seen: dict[str, set[str]] = {name: set() for name in self.conditions}

    def keeps(self, row: Mapping[str, Any]) -> bool:
        kept = True
        for name, wanted in self.conditions.items():
            value = _attribute(row, name)
            if value is not None and len(self._seen[name]) < _MOST_VALUES_SHOWN:
                self._seen[name].add(str(value))
            kept &= value is not None and _same_value(value, wanted)
        return kept

    def nothing_kept(self, location: str) -> UserError:
        if not self.conditions:
            return UserError(f"{location} holds no images in this split. Choose another with --split.")
        found = "; ".join(
            f"{name} has values such as {', '.join(sorted(values))}" if values else f"no image has a {name}"
            for name, values in self._seen.items()
        )
        return UserError(f"--filter '{self._text}' keeps no image of {location}: {found}. Change the filter.")


def _attribute(row: Mapping[str, Any], name: str) -> Any:
    """A field of the row or of a record in it, such as `attributes`. FiftyOne wraps values in {"label": ...}."""
    holder = next((fields for fields in (row, *row.values()) if isinstance(fields, Mapping) and name in fields), {})
    value = holder.get(name)
    return value.get("label") if isinstance(value, Mapping) else value
