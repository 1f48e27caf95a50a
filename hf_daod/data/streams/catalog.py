"""Which files make up a subset and its splits, as `datasets` finds them: by the card's `configs`, or else by name."""

import copy
import logging
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCard

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import Purpose, choose_splits, split_of_folders
from hf_daod.data.streams.storage.stores import Store

logger = logging.getLogger(__name__)

Splits = dict[str, list[str]]  # the files of each split

_CARD = "README.md"


def subset_files(store: Store, subset: str | None) -> tuple[list[str], Splits]:
    """The subset's files, and the splits that the card declares for them, if any."""
    config = _config(store, subset)
    folder = posixpath.normpath(config.get("data_dir") or "")
    if "data_files" not in config:
        return [path for path in store.sizes if folder == "." or path.startswith(f"{folder}/")], {}
    declared = _resolved(store, sanitize_patterns(config["data_files"]), folder)
    return sorted({path for paths in declared.values() for path in paths}), declared


def splits_by_name(store: Store, paths: Sequence[str]) -> Splits:
    """For tables and archives: `train/0.tar`, `val.zip`, `data/foggy-00000-of-00002.parquet`."""
    store = copy.copy(store)
    store.sizes = {path: store.sizes[path] for path in paths}
    patterns = get_data_patterns(store.url())
    if all(own[0].startswith("data/") for own in patterns.values()):  # checkpoints know shards in the order of paths
        patterns = dict(sorted(patterns.items(), key=lambda split: split[1]))
    return {} if list(patterns.values()) == [["**"]] else _resolved(store, patterns, "")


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


def _resolved(store: Store, patterns: Mapping[str, Sequence[str]], folder: str) -> Splits:
    splits: Splits = {}
    for split, own in patterns.items():
        urls = set()
        for pattern in own:
            with suppress(FileNotFoundError):
                urls.update(resolve_pattern(store.url(posixpath.normpath(posixpath.join(folder, pattern))), ""))
        splits[str(split)] = sorted(url.removeprefix(store.url()) for url in urls)
    return splits
