"""Which files make up a subset and its splits, by the rules of `datasets`: the card's `configs`, or else the names."""

import logging
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml
from datasets.data_files import (
    DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME,
    DEFAULT_PATTERNS_SPLIT_IN_FILENAME,
    sanitize_patterns,
)
from datasets.utils.metadata import MetadataConfigs
from fsspec.utils import glob_translate
from huggingface_hub import DatasetCard

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import Purpose, choose_splits, split_of_folders
from hf_daod.data.streams.stores import Store

logger = logging.getLogger(__name__)

Splits = dict[str, list[str]]  # the files of each split

_CARD = "README.md"
_SHARD = re.compile(r"(?:.*/)?(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names its files


def subset_files(store: Store, subset: str | None) -> tuple[list[str], Splits]:
    """The subset's files, and the splits that the card declares for them, if any."""
    config = _config(store, subset)
    folder = config.get("data_dir") or ""
    if "data_files" not in config:
        return _matching(store.sizes, [posixpath.join(folder, "**")]), {}
    declared = {
        split: _matching(store.sizes, (posixpath.join(folder, pattern) for pattern in patterns))
        for split, patterns in sanitize_patterns(config["data_files"]).items()
    }
    return sorted({path for paths in declared.values() for path in paths}), declared


def splits_by_name(paths: Sequence[str]) -> Splits:
    """For parquet files and archives: `train/0.tar`, `val.zip`, `data/foggy-00000-of-00002.parquet`."""
    matches = (_SHARD.fullmatch(path) for path in paths if path.startswith("data/"))
    if shards := grouped((match[1], match[0]) for match in matches if match):
        return shards
    for rules in (DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, DEFAULT_PATTERNS_SPLIT_IN_FILENAME):
        pairs = ((str(split), path) for split, patterns in rules.items() for path in _matching(paths, patterns))
        if found := grouped(pairs):
            return found
    return {}


def splits_by_folder(paths: Iterable[str]) -> Splits:
    """For images, whose own names say nothing: `train_1.jpg` may show a train."""
    return grouped((split, path) for path in paths if (split := split_of_folders(path.split("/")[:-1])))


def chosen_splits(splits: Splits, paths: Sequence[str], options: DataOptions, purpose: Purpose, where: str) -> Splits:
    """The splits to read. Without any, all `paths` under ""."""
    # On the Hub, data without splits is shown as `train`.
    names = choose_splits(splits, None if not splits and options.split == "train" else options.split, purpose, where)
    if not names:
        return {"": list(paths)}
    if outside := sorted(set(paths).difference(*splits.values())):
        logger.warning("%s: leaving out %d files of no split, such as %s.", where, len(outside), outside[0])
    return {name: splits[name] for name in names}


def _config(store: Store, subset: str | None) -> Mapping[str, Any]:
    try:
        card = store.read(_CARD).decode("utf-8-sig", "replace") if _CARD in store.sizes else ""
        configs = (
            MetadataConfigs.from_dataset_card_data(DatasetCard(card).data) if "configs:" in card else MetadataConfigs()
        )
        name = subset or configs.get_default_config_name()
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(f"The metadata of {store.where(_CARD)} is malformed: {error}") from error
    if not configs and subset in (None, "default"):
        return {}
    if name not in configs:
        problem = f"has no subset '{subset}'" if subset else "has several subsets"
        remedy = f"Set `subset` to one of: {', '.join(configs)}" if configs else "Leave `subset` out"
        raise UserError(f"{store.location} {problem}. {remedy}.")
    return configs[name]


def _matching(paths: Iterable[str], patterns: Iterable[str]) -> list[str]:
    rule = re.compile("|".join(glob_translate(posixpath.normpath(pattern)) for pattern in patterns))
    return list(filter(rule.fullmatch, paths))
