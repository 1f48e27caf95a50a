"""LabelMe, and the tools that write as it does: a JSON file of shapes for each image."""

import math
import re
from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.data.files.label_files import read_head, read_json
from hf_daod.data.files.tree import Tree
from hf_daod.data.formats.folder import main_images
from hf_daod.data.formats.shapes import NOT_BOXES, Corners, around_points
from hf_daod.data.listings.listing import Listing, ObjectCollector, Readers
from hf_daod.data.listings.pairing import pair_files, paired_readers
from hf_daod.data.options import DataOptions

_KEY = re.compile(rb'"shapes"\s*:\s*\[|"imageData"\s*:')
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_IGNORED = "__ignore__"
_SNIFFED_FILES = 4  # in each folder


class _Shape(msgspec.Struct, gc=False):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None  # early versions drew only polygons
    group_id: int | str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_width: float | None = None
    image_height: float | None = None


def find(tree: Tree, options: DataOptions) -> Readers:
    """A file belongs to the image with the same stem."""
    label_files = [
        file
        for files in tree.by_folder(".json").values()
        if any(_KEY.search(read_head(file)) for file in files[:_SNIFFED_FILES])
        for file in files
    ]
    if not label_files or tree.is_file:
        return {}
    return paired_readers(pair_files(main_images(tree), label_files, tree), tree, _read)


def _read(pairs: dict[str, str]) -> Listing:
    collector, sizes, problems = ObjectCollector(), [], Counter[str]()
    for image, file in enumerate(pairs.values()):
        content = read_json(file, _File, "LabelMe's format")
        sizes.append((content.image_width or 0, content.image_height or 0))
        shapes = [shape for shape in content.shapes if shape.shape_type not in _WITHOUT_AREA and len(shape.points) > 1]
        problems[NOT_BOXES] += len(content.shapes) - len(shapes)
        for name, box in _objects(shapes):
            if not name:
                raise UserError(f"{file}: a shape has no label. Give it one, since classes match by name.")
            collector.add(image, None if name == _IGNORED else name, box, crowd=name == _IGNORED)
    return Listing(list(pairs), collector.finish(), stated_sizes=np.array(sizes), problems=+problems)


def _objects(shapes: list[_Shape]) -> Iterator[tuple[str, Corners]]:
    """Polygons of one label and group are the visible parts of one object."""

    def object_of(place: int, shape: _Shape) -> object:
        is_part = shape.group_id is not None and shape.shape_type in ("polygon", None)
        return (shape.label, shape.group_id) if is_part else place

    for parts in grouped((object_of(place, shape), shape) for place, shape in enumerate(shapes)).values():
        points = [point for part in parts for point in part.points]
        if parts[0].shape_type == "circle":  # its centre, and a point on it
            (x, y), radius = points[0], math.dist(*points[:2])
            points = [(x - radius, y - radius), (x + radius, y + radius)]
        yield parts[0].label.strip(), around_points([number for point in points for number in point])
