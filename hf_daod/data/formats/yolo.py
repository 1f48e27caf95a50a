"""YOLO: a text file for each image, with class names in a YAML file or, as darknet has it, in a list."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from hf_daod.core.errors import UserError
from hf_daod.data.filters import NothingKept
from hf_daod.data.formats.folder import main_images
from hf_daod.data.formats.kitti import has_kitti_rows
from hf_daod.data.formats.locating import locate_images
from hf_daod.data.formats.pairing import pair_files, paired_readers
from hf_daod.data.label_files import parse_numbers, read_head, read_lines, read_text
from hf_daod.data.listing import Listing, ObjectCollector, Readers
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import split_role
from hf_daod.data.tree import Tree, stem_of

_NAME_LISTS = (".names", "/classes.txt", "/_darknet.labels")
_NAMES_KEY = re.compile(rb"""(^|[\r\n{,])\s*["']?(names|nc)["']?\s*:""")
_ROW = re.compile(rb"\d+(\.0*)?([ \t]+[-+.\deE]+){4,}\s*([\r\n]|$)")
_NO_LABELS = re.compile(r"/ImageSets/|/README[^/]*$")
_ABSENT: tuple[object, ...] = ("", "null", "~", [])
_PAST_EDGE = 2.0  # a fraction may overshoot 1, and is clipped; a larger value is in pixels
_SNIFFED_FILES = 32


class _Schema(NamedTuple):
    names: dict[int, str]
    keypoints: bool  # the values after a row's box are keypoints, and the row is no polygon


def find(tree: Tree, options: DataOptions) -> Readers:
    """The YAML file names the splits. Without one, darknet's `train.txt` and the like do, or else the folders."""
    configs = [
        file for file in tree.ending(".yaml", ".yml") if stem_of(file) == "data" or _NAMES_KEY.search(read_head(file))
    ]
    if configs:
        config = _shallowest(configs)
        settings = _read_yaml(config)
        if splits := [key for key, value in settings.items() if split_role(key) and value not in _ABSENT]:
            return {split: partial(_read_entry, config, settings, split) for split in splits}
    if tree.is_file and not tree.location.name.endswith((".yaml", ".yml")):
        return {}
    return _find_loose(Tree(tree.root, options.images) if tree.is_file else tree, configs or tree.ending(*_NAME_LISTS))


def _find_loose(tree: Tree, name_files: list[str]) -> Readers:
    texts = [file for file in tree.ending(".txt") if not file.endswith(_NAME_LISTS) and not _NO_LABELS.search(file)]
    label_files = [file for file in texts if not split_role(stem_of(file))]
    sample = label_files[:: max(1, len(label_files) // _SNIFFED_FILES)]
    if not any(_ROW.match(read_head(file)) for file in sample) and (not name_files or has_kitti_rows(label_files)):
        return {}
    pairs = pair_files(main_images(tree), label_files, tree)
    labelled_folders = {os.path.dirname(image) for image, file in pairs.items() if file}
    if not labelled_folders:
        return {}
    schema = partial(_read_schema, name_files or _name_files_above(tree), tree)
    if lists := {stem_of(file): file for file in texts if split_role(stem_of(file))}:
        return {split: partial(_read_list, file, split, tree, schema) for split, file in lists.items()}
    # Where a folder has labels, an image without its file is an empty scene.
    pairs |= {image: "" for image, file in pairs.items() if not file and os.path.dirname(image) in labelled_folders}
    return paired_readers(pairs, label_files, tree, lambda own: _read_labels(own, schema()))


def _shallowest(files: Sequence[str]) -> str:
    depth = min(file.count("/") for file in files)
    first, *others = (file for file in files if file.count("/") == depth)
    if any(read_text(other).split() != read_text(first).split() for other in others):
        raise UserError(f"Several files name the classes: {', '.join([first, *others])}. Give one, or its folder.")
    return first


def _name_files_above(tree: Tree) -> list[str]:
    """For a split's own folder, as `train` in Roboflow's export."""
    return [str(file) for name in ("data.yaml", "classes.txt") if (file := tree.root.parent / name).is_file()][:1]


def _read_yaml(file: str) -> dict[str, Any]:
    try:
        settings = yaml.load(read_text(file), yaml.BaseLoader)  # keeps all as text: a class `no` isn't False
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{file}{line}: {getattr(error, 'problem', error)}. Repair the YAML.") from error
    except RecursionError as error:
        raise UserError(f"{file} is past the limit of nesting, about 300 levels. Is it a dataset's YAML?") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} should map `train`, `val` and `names` to their values.")
    return settings


def _read_schema(files: Sequence[str], tree: Tree) -> _Schema:
    if not files:
        raise UserError(
            f"{tree.location} has YOLO labels but no class names. Add a data.yaml with `names`, "
            "or a classes.txt with one name on each line."
        )
    file = _shallowest(files)
    if file.lower().endswith((".yaml", ".yml")):
        return _schema_in(_read_yaml(file), file)
    return _schema_in({"names": [name for _, name in read_lines(file)]}, file)


def _schema_in(settings: dict[str, Any], file: str) -> _Schema:
    names = settings.get("names")
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if (
        not names
        or not isinstance(names, dict)
        or not all(number.isdecimal() and isinstance(name, str) and name.strip() for number, name in names.items())
    ):
        raise UserError(f"{file}: `names` should list the classes' names, or map each class's number to its name.")
    return _Schema(dict(sorted((int(number), name.strip()) for number, name in names.items())), "kpt_shape" in settings)


def _read_entry(config: str, settings: dict[str, Any], split: str, labels: bool) -> Listing:
    entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
    if not all(isinstance(entry, str) for entry in [*entries, settings.get("path", "")]):
        raise UserError(f"{config}: `path` and `{split}` should be paths, and `{split}` may be a list of them.")
    images: list[str] = []
    for entry in entries:
        place = _resolve(entry, settings.get("path", ""), split, Path(config))
        images += Tree(place).images if place.is_dir() else _listed_images(str(place), split, Tree(Path(config).parent))
    return _read_images(images, _schema_in(settings, config) if labels else None)


def _resolve(entry: str, base: str, split: str, config: Path) -> Path:
    """Where a split's entry points. What lies beside the YAML goes before a path from another machine."""
    here = config.parent
    entry, base = (os.path.expanduser(text.replace("\\", "/")) for text in (entry, base))
    parts = [part for part in PurePosixPath(entry).parts if part not in ("/", "..")]
    # An ending that has lost the split's name would be the images of all splits.
    last = max((place for place, part in enumerate(parts) if split_role(part)), default=len(parts) - 1)
    endings = [parts[start:] for start in range(max(last, 0) + 1)]
    siblings = [name for name in sorted(os.listdir(here)) if split_role(name) == split_role(split)]
    candidates = [
        *([] if os.path.isabs(base) or not base else [here / base / entry]),
        here.joinpath(*parts),
        here / base / entry,
        *(here.joinpath(*ending) for ending in endings),
        here.parent / base / entry,
        *(here / name / "images" for name in siblings),
    ]
    for candidate in candidates:
        if candidate.exists():
            return Path(os.path.normpath(candidate))
    raise NothingKept(
        f"{config}: the split `{split}` is at {here / base / entry}, which doesn't exist. Correct the path."
    )


def _listed_images(file: str, split: str, tree: Tree) -> list[str]:
    return locate_images([line for _, line in read_lines(file)], file, split, tree)


def _read_list(file: str, split: str, tree: Tree, schema: Callable[[], _Schema], labels: bool) -> Listing:
    return _read_images(_listed_images(file, split, tree), schema() if labels else None)


def _read_images(images: Sequence[str], schema: _Schema | None) -> Listing:
    images = list(dict.fromkeys(images))
    pairs = {image: _label_file(image) for image in images} if schema else {}
    return _read_labels(pairs, schema) if schema and any(pairs.values()) else Listing(images)


def _label_file(image: str) -> str:
    """Under `labels` in place of the last `images`, or beside the image, or "" for none."""
    beside = f"{image.rpartition('.')[0]}.txt"
    apart = re.sub(r"^(.*)/(?:images|JPEGImages)/", r"\1/labels/", beside, flags=re.IGNORECASE)
    return next((file for file in (apart, beside) if os.path.isfile(file)), "")


def _read_labels(pairs: dict[str, str], schema: _Schema) -> Listing:
    collector = ObjectCollector(list(schema.names.values()))
    for image, file in enumerate(pairs.values()):
        for number, line in read_lines(file) if file else ():
            if not line.startswith("#"):
                collector.add(image, *_parse_row(line, schema, f"{file}, line {number}"))
    return Listing(list(pairs), replace(collector.finish(), relative=True))


def _parse_row(line: str, schema: _Schema, where: str) -> tuple[str, tuple[float, float, float, float]]:
    """A class and relative corners, from a centre and size or from a polygon."""
    number, *values = parse_numbers(line.split(), where)
    names, values = schema.names, values[:4] if schema.keypoints else values
    if len(values) < 4 or len(values) % 2:
        raise UserError(
            f"{where}: found {len(values) + 1} values. A row is a class with centre x, centre y, width and height, "
            "or with a polygon's points."
        )
    if number not in names:
        raise UserError(
            f"{where}: class {number:g} has no name. The {len(names)} names cover {min(names)} to {max(names)}; add it."
        )
    if max(values) > _PAST_EDGE:
        raise UserError(f"{where}: {max(values):g} looks like pixels. Divide by the image's width and height.")
    if len(values) == 4:
        x, y, width, height = values
        return names[int(number)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    xs, ys = values[0::2], values[1::2]
    return names[int(number)], (min(xs), min(ys), max(xs), max(ys))
