"""What a dataset holds, as its reader sees it."""

import random
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_daod.core.drawing import draw, grid
from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Record
from hf_daod.data.cleaning import box_areas
from hf_daod.data.formats.kitti import DONT_CARE
from hf_daod.data.images import UnreadableImage, decode, image_size
from hf_daod.data.opening import open_dataset
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import ALL_SPLITS

MISSING = "image files that don't exist"
UNREADABLE = "images that can't be read"
_FETCHED_IMAGES = 32  # of images that have to be fetched, only so many are measured
_SHEET_IMAGES, _SHEET_COLUMNS, _CELL_SIDE = 12, 4, 480


@dataclass(frozen=True)
class Inspection:
    """A dataset's counts and sizes. A spread is the minimum, median and maximum in pixels."""

    name: str
    format: str
    images: int
    splits: dict[str, int | None]
    classes: list[str]
    boxes: dict[str, int]  # of each class that has any, crowd regions included
    crowd: int
    difficult: int
    images_without_boxes: int
    images_measured: int
    image_sizes: dict[str, list[float]]  # the spread of width and of height
    box_sizes: dict[str, list[float]]  # the spread of width, height, and the square root of the area
    problems: dict[str, int]
    examples: dict[str, str]  # an image for each problem with a file

    def as_json(self) -> dict[str, Any]:
        """Plain values, for `json.dumps`."""
        return asdict(self)

    def show(self, console: Console) -> None:
        """Print the summary and the classes."""
        summary = Table.grid(padding=(0, 2))
        summary.add_column(style="bold", no_wrap=True)
        summary.add_column(overflow="fold")
        for heading, text in self._facts():
            summary.add_row(heading, Text(text))
        console.print(summary)
        if self.classes or self.boxes:
            counts = Table("class", box=None, pad_edge=False)
            counts.add_column("boxes", justify="right")
            for name, count in (dict.fromkeys(self.classes, 0) | self.boxes).items():
                counts.add_row(Text(name), f"{count:,}")
            console.print()
            console.print(counts)

    def _facts(self) -> list[tuple[str, str]]:
        splits = ", ".join(name if count is None else f"{name} {count:,}" for name, count in self.splits.items())
        boxes = (
            f"{sum(self.boxes.values()):,} ({self.crowd:,} crowd, {self.difficult:,} difficult); "
            f"{self.images_without_boxes:,} images have none"
        )
        facts = [
            ("data", self.name),
            ("format", self.format),
            ("images", f"{self.images:,}" + (f" ({splits})" if splits else "")),
            ("boxes", boxes if self.classes else "no labels"),
        ]
        for kind, spreads in (("image", self.image_sizes), ("box", self.box_sizes)):
            for side, (least, median, most) in spreads.items():
                facts.append((f"{kind} {side}", f"{least:g} to {most:g} pixels, median {median:g}"))
        for problem, count in self.problems.items():
            example = f", such as {self.examples[problem]}" if problem in self.examples else ""
            facts.append(("problem", f"{problem}: {count:,}{example}"))
        return facts if self.problems else [*facts, ("problems", "none")]


def inspect(data: str | Path, options: DataOptions = DataOptions(), sheet: Path | None = None) -> Inspection:
    """Go through the data once: all splits, unless the options name some. `sheet` gets a sample with boxes drawn."""
    dataset = open_dataset(data, replace(options, split=options.split or ALL_SPLITS), partly_labelled=True)
    survey = _Survey()
    for record in dataset:
        survey.add(record)
    if sheet is not None:
        _save_sheet(survey.sample, dataset, Path(sheet))
    return survey.result(dataset)


class _Survey:
    """Running counts over records, and an even sample of the readable ones."""

    def __init__(self) -> None:
        self.sample: list[Record] = []
        self._random = random.Random(0)
        self._counts: Counter[str] = Counter()
        self._labels: Counter[int] = Counter()
        self._problems: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._image_sizes: list[tuple[int, int]] = []
        self._boxes = [np.empty((0, 4))]

    def add(self, record: Record) -> None:
        self._counts["images"] += 1
        if (objects := record.annotations) is not None:
            self._labels.update(objects.labels.tolist())
            self._counts.update(
                crowd=int(objects.crowd.sum()),
                difficult=int(objects.difficult.sum()),
                empty=int(not len(objects.labels)),
            )
            self._boxes.append(objects.boxes)
        if not callable(record.image) or self._counts["images"] <= _FETCHED_IMAGES:
            self._measure(record)

    def _measure(self, record: Record) -> None:
        try:
            self._image_sizes.append(image_size(record))
        except UnreadableImage:
            problem = MISSING if isinstance(record.image, Path) and not record.image.exists() else UNREADABLE
            self._problems[problem] += 1
            self._examples.setdefault(problem, record.name)
            return
        if len(self.sample) < _SHEET_IMAGES:
            self.sample.append(record)
        elif (place := self._random.randrange(len(self._image_sizes))) < _SHEET_IMAGES:
            self.sample[place] = record

    def result(self, dataset: Dataset) -> Inspection:
        names = (*dataset.classes, DONT_CARE)  # EVERY_CLASS indexes the last
        sizes, boxes = np.array(self._image_sizes).reshape(-1, 2), np.concatenate(self._boxes)
        return Inspection(
            name=dataset.name,
            format=dataset.format,
            images=self._counts["images"],
            splits=dict(dataset.splits),
            classes=list(dataset.classes),
            boxes={names[label]: count for label, count in self._labels.most_common()},
            crowd=self._counts["crowd"],
            difficult=self._counts["difficult"],
            images_without_boxes=self._counts["empty"],
            images_measured=len(sizes),
            image_sizes=_spreads(width=sizes[:, 0], height=sizes[:, 1]),
            box_sizes=_spreads(
                width=boxes[:, 2] - boxes[:, 0], height=boxes[:, 3] - boxes[:, 1], scale=np.sqrt(box_areas(boxes))
            ),
            problems={**dataset.problems, **self._problems},
            examples=self._examples,
        )


def _spreads(**columns: np.ndarray) -> dict[str, list[float]]:
    return {name: np.quantile(values, (0, 0.5, 1)).round(1).tolist() for name, values in columns.items() if len(values)}


def _save_sheet(sample: list[Record], dataset: Dataset, path: Path) -> None:
    if not sample:
        raise UserError(f"{dataset.name} has no readable image for the contact sheet. Name their folder with --images.")
    sample = sorted(sample, key=lambda record: record.name)
    sheet = grid([_cell(record, dataset) for record in sample], _SHEET_COLUMNS, [record.name for record in sample])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise UserError(f"Can't write the contact sheet {path}: {error}. Give a writable .png or .jpg path.") from error


def _cell(record: Record, dataset: Dataset) -> Image.Image:
    """Resized before it is drawn on, so that names stay legible."""
    image = decode(record)
    scale = _CELL_SIDE / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    objects = record.annotations
    return image if objects is None else draw(image, objects.boxes * scale, objects.labels, dataset.classes)
