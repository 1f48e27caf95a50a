"""Recognise the layout of a store's files, and open the wanted split of it."""

import logging
from collections.abc import Sequence

from datasets.load import infer_module_for_data_files_list

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.files.kinds import unread_media
from hf_daod.data.images.decoding import is_image_name
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import Purpose
from hf_daod.data.streams.catalog import Splits, chosen_splits, splits_by_folder, splits_by_name, subset_files
from hf_daod.data.streams.listings import FiftyOne, ImageFolder
from hf_daod.data.streams.parquet import Parquet
from hf_daod.data.streams.rows import Layout
from hf_daod.data.streams.storage.paths import FIFTYONE_INDEX, MOST_PREVIEWS, container_format
from hf_daod.data.streams.storage.stores import Store
from hf_daod.data.streams.storage.zips import ZipStore
from hf_daod.data.streams.tables import Table
from hf_daod.data.streams.webdataset import WebDataset

logger = logging.getLogger(__name__)

BESIDE = "images beside the archives, taken for previews and left out"
_IMAGES = "imagefolder"
_OTHER_BUILDERS = ("webdataset", "parquet", "json", "csv", "hdf5", "lance", "vortex")  # whose rows can hold images


def open_layout(store: Store, options: DataOptions, purpose: Purpose, labels: bool) -> Layout:
    if FIFTYONE_INDEX in store.sizes and options.format in (None, FiftyOne.format):
        return FiftyOne(store, options, purpose, labels)
    files, declared = subset_files(store, options.subset)
    format, files = _format_of(files, options.format, store.location)
    splits = {name: kept for name, paths in declared.items() if (kept := sorted(set(paths).intersection(files)))}
    splits = splits or (splits_by_folder(files) if format == _IMAGES else splits_by_name(store, files))
    if format == "zip":
        return _open_zips(store, files, splits, options, purpose, labels)
    chosen = chosen_splits(splits, files, options, purpose, store.location)
    if format == _IMAGES:
        return ImageFolder(store, chosen, options, labels, format)
    if options.fog:
        logger.warning("--fog chooses nothing in %s. Use --filter if it holds several densities.", store.location)
    return {"parquet": Parquet, "webdataset": WebDataset}.get(format, Table)(store, chosen, options, labels, format)


def _format_of(files: Sequence[str], wanted: str | None, location: str) -> tuple[str, list[str]]:
    """And its files. `datasets` alone would go by the commonest suffix, which may be that of previews or labels."""
    found = grouped((_IMAGES if is_image_name(path) else container_format(path) or "", path) for path in files)
    others = found.pop("", [])
    if wanted not in found and (wanted or not found):
        found |= grouped(
            (kind, path) for path in others if (kind := infer_module_for_data_files_list([path])[0]) in _OTHER_BUILDERS
        )
    if not found:
        raise UserError(
            f"{location} holds nothing that can be streamed: tables such as parquet, zip or tar archives, images, "
            f"or FiftyOne's {FIFTYONE_INDEX}. Download and unpack it, and give the folder."
        )
    if wanted is None and len(found) > 1 and 0 < len(found.get(_IMAGES, ())) <= MOST_PREVIEWS:
        del found[_IMAGES]
    if wanted in found or (wanted is None and len(found) == 1):
        return (format := wanted or next(iter(found))), found[format]
    problem = f"is not in the format '{wanted}'" if wanted else "fits several formats"
    raise UserError(f"{location} {problem}. Set --format to one of: {', '.join(sorted(found))}.")


def _open_zips(
    store: Store, archives: list[str], splits: Splits, options: DataOptions, purpose: Purpose, labels: bool
) -> Layout:
    """Where the archives' names don't part them into splits, the folders inside may."""
    parted = len(set(map(tuple, splits.values()))) > 1
    if parted:
        splits = chosen_splits(splits, archives, options, purpose, store.location)
    prefixed = len(archives) > 1
    opened = sorted({path for paths in splits.values() for path in paths}) if parted else archives
    members = ZipStore(store, opened, prefixed)
    images = list(filter(is_image_name, members.sizes))
    by_archive = {
        name: [image for image in images if not prefixed or image.startswith(tuple(f"{path}/" for path in paths))]
        for name, paths in splits.items()
    }
    if not parted:
        by_archive = chosen_splits(splits_by_folder(images) or by_archive, images, options, purpose, store.location)
    layout = ImageFolder(members, by_archive, options, labels, "zip")
    for problem, files in (unread_media(store.sizes) | {BESIDE: list(filter(is_image_name, store.sizes))}).items():
        layout.unused |= {problem: layout.unused.get(problem, []) + files} if files else {}
    return layout
