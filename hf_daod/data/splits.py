"""Recognise the names of splits, and choose among them."""

import logging
import re
from collections.abc import Iterable
from typing import Literal

from hf_daod.core.errors import UserError

logger = logging.getLogger(__name__)

Purpose = Literal["train", "val"]
ALL_SPLITS = "all"

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
    "train_extra": "train_extra",
}
_YEAR = re.compile(r"[_-]?\d{4}$")


def split_role(name: str) -> str | None:
    """What a split's name means: "val" for `valid`, `Validation` or `val2017`. None for other words."""
    return _ROLES.get(_YEAR.sub("", name.lower()))


def split_of_folders(folders: Iterable[str]) -> str:
    """The first of these folder names that names a split, or ""."""
    return next((folder for folder in folders if split_role(folder)), "")


def split_of_stem(stem: str) -> str:
    """The last word of a file's stem that names a split, as in `instances_val2017`, or ""."""
    return split_of_folders(reversed(re.split(r"[\W_]+", stem)))


def choose_splits(available: Iterable[str], wanted: str | None, purpose: Purpose, where: str) -> list[str]:
    """The splits to read. Data without splits gives [], and is taken whole.

    `wanted` is the user's choice: a name, names joined by `+`, or `all`. Without it, `purpose` decides.
    """
    names = list(available)
    if wanted == ALL_SPLITS and wanted not in names:
        return names
    if wanted:
        if not names:
            raise UserError(f"{where} has no splits, so there is no '{wanted}' to take. Leave out --split.")
        return list(dict.fromkeys(_find(names, part.strip(), where) for part in wanted.split("+")))
    if len(names) == 1 and split_role(names[0]) not in (purpose, None):
        logger.warning("%s has no '%s' split: taking its only one, '%s'.", where, purpose, names[0])
    return names if len(names) <= 1 else [_find(names, purpose, where, exact_first=False)]


def _find(names: list[str], wanted: str, where: str, exact_first: bool = True) -> str:
    if exact_first and wanted in names:
        return wanted
    role = _ROLES.get(wanted.lower())
    matches = [name for name in names if name.lower() == wanted.lower() or (role and split_role(name) == role)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UserError(f"{where} has several '{wanted}' splits: {', '.join(matches)}. Choose with --split.")
    raise UserError(f"{where} has no split '{wanted}'. Its splits are {', '.join(names)}. Choose with --split.")
