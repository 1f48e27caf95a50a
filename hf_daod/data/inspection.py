"""What a dataset holds, as its reader sees it."""

import random
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_daod.core.drawing import drawn_name
from hf_daod.core.records import Dataset, Frame, Record
from hf_daod.core.terminal import printable
from hf_daod.data.classes import NO_MAP, ClassMap, mapped_names, match_classes, renamed, unused_keys
from hf_daod.data.cleaning import FILES_NAMED, box_areas, describe_problem
from hf_daod.data.files.kinds import VIDEO
from hf_daod.data.formats.kitti import DONT_CARE
from hf_daod.data.images.decoding import (
    MAX_PIXELS,
    OversizedImage,
    UnreadableImage,
    UnsupportedImage,
    image_content,
    image_size,
    read_header,
)
from hf_daod.data.images.duplicates import Content, content_of, equal_groups
from hf_daod.data.indexed import listed
from hf_daod.data.joining import parts_of
from hf_daod.data.opening import Data, open_dataset, path_of
from hf_daod.data.options import DataOptions
from hf_daod.data.sheet import SHEET_IMAGES, check_sheet, save_sheet
from hf_daod.data.splits import ALL_SPLITS
from hf_daod.data.video.facts import VideoFacts, is_quick_to_decode

MISSING = "image files that don't exist"
UNREADABLE = "images that can't be read"
UNSUPPORTED = "images that need converting to RGB or grey PNG, such as HEIC or TIFF with float colour or extra bands"
OVERSIZED = f"images past the limit of {MAX_PIXELS:,} pixels"
DUPLICATES = "images that are copies of another"
IDLE_KEYS = "keys of --class_map that name none of the data's classes"
_FAULTS = (
    (FileNotFoundError, MISSING),
    (UnsupportedImage, UNSUPPORTED),
    (OversizedImage, OVERSIZED),
    (Exception, UNREADABLE),
)
_FETCHED_IMAGES = 32  # of images that have to be fetched, only so many are measured
_FILES_SHOWN = 10  # of each problem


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
    problem_files: dict[str, list[str]]  # the first files of each problem that has any
    class_map: dict[str, str | None]  # what each of the data's classes has become, where that differs
    videos: list[VideoFacts]

    def as_json(self) -> dict[str, Any]:
        """Plain values, for `json.dumps`."""
        return asdict(self)

    def show(self, console: Console) -> None:
        """Print the summary and the classes."""
        summary = Table.grid(padding=(0, 2))
        summary.add_column(style="bold", no_wrap=True)
        summary.add_column(overflow="fold")
        for heading, text in self._facts():
            summary.add_row(heading, Text(printable(text)))
        console.print(summary)
        if self.classes or self.boxes:
            counts = Table("class", box=None, pad_edge=False)
            counts.add_column("boxes", justify="right")
            for name, count in (dict.fromkeys(self.classes, 0) | self.boxes).items():
                drawn = drawn_name(self.classes.index(name), self.classes) if name in self.classes else name
                counts.add_row(Text(printable(name if drawn == name else f"{name} (drawn as {drawn})")), f"{count:,}")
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
        facts += [("class map", f"{old} → {new}" if new else f"{old} dropped") for old, new in self.class_map.items()]
        facts += [("video", str(video)) for video in self.videos[:_FILES_SHOWN]]
        if len(self.videos) > _FILES_SHOWN:
            facts.append(("video", f"and {len(self.videos) - _FILES_SHOWN:,} more"))
        for kind, spreads in (("image", self.image_sizes), ("box", self.box_sizes)):
            for side, (least, median, most) in spreads.items():
                facts.append((f"{kind} {side}", f"{least:g} to {most:g} pixels, median {median:g}"))
        for problem, count in self.problems.items():
            files = self.problem_files.get(problem, [])[:_FILES_SHOWN]
            facts.append(("problem", describe_problem(problem, count, files)))
        return facts if self.problems else [*facts, ("problems", "none")]


def inspect(
    data: Data, options: DataOptions = DataOptions(), sheet: Path | None = None, class_map: ClassMap = NO_MAP
) -> Inspection:
    """Go through the data once: all splits, unless the options name some. `sheet` gets a sample with boxes drawn."""
    if sheet is not None:
        check_sheet(sheet := Path(sheet).expanduser(), filter(None, [path_of(data), options.images]))
    dataset = open_dataset(data, replace(options, split=options.split or ALL_SPLITS), partly_labelled=True)
    videos = [part for part in parts_of(dataset) if part.format == VIDEO]
    decodes, own_classes = is_quick_to_decode(videos), dataset.classes
    if class_map and own_classes:
        dataset = match_classes(dataset, mapped_names(dataset, class_map), class_map)
    survey = _Survey()
    for record in dataset if decodes else listed(dataset):
        survey.add(record)
    if sheet is not None:
        save_sheet(survey.sample, dataset, sheet)
    changes = {old: new for old, new in zip(own_classes, renamed(own_classes, class_map), strict=True) if old != new}
    facts = [VideoFacts.of(video, decodes) for video in videos]
    return survey.result(dataset, changes, unused_keys(own_classes, class_map), facts)


class _Survey:
    """Running counts over records, and an even sample of the readable ones."""

    def __init__(self) -> None:
        self.sample: list[Record] = []
        self._random = random.Random(0)
        self._counts: Counter[str] = Counter()
        self._labels: Counter[int] = Counter()
        self._faulty: dict[str, list[str]] = defaultdict(list)
        self._contents: list[Content] = []
        self._image_sizes: list[tuple[int, int]] = []
        self._boxes = [np.empty((0, 4))]

    def add(self, record: Record) -> None:
        self._counts["images"] += 1
        if (objects := record.annotations) is not None:
            self._labels.update(objects.labels.tolist())
            self._counts["crowd"] += int(objects.crowd.sum())
            self._counts["difficult"] += int(objects.difficult.sum())
            self._counts["empty"] += not len(objects.labels)
            self._boxes.append(objects.boxes)
        if not callable(record.image) or self._counts["images"] <= _FETCHED_IMAGES:
            self._measure(record)

    def _measure(self, record: Record) -> None:
        content = None if isinstance(record.image, Frame) else image_content(record)
        try:
            if content is not None:
                self._contents.append(content_of(record.name, content))
                record = replace(record, size=record.size or read_header(content, record.name)[:2])
            self._image_sizes.append(record.size or image_size(record))
        except (OSError, ValueError, UnreadableImage) as error:
            self._faulty[next(problem for kind, problem in _FAULTS if isinstance(error, kind))].append(record.name)
            return
        if len(self.sample) < SHEET_IMAGES:
            self.sample.append(record)
        elif (place := self._random.randrange(len(self._image_sizes))) < SHEET_IMAGES:
            self.sample[place] = record

    def result(
        self, dataset: Dataset, class_map: dict[str, str | None], idle_keys: list[str], videos: list[VideoFacts]
    ) -> Inspection:
        names = (*dataset.classes, DONT_CARE)  # EVERY_CLASS indexes the last
        sizes, boxes = np.array(self._image_sizes).reshape(-1, 2), np.concatenate(self._boxes)
        for first, *copies in equal_groups(self._contents):
            self._faulty[DUPLICATES] += [f"{copy.name} = {first.name}" for copy in copies]
        if idle_keys:
            self._faulty[IDLE_KEYS] = idle_keys
        files = {problem: list(own[:FILES_NAMED]) for problem, own in {**dataset.problem_files, **self._faulty}.items()}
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
            problems={**dataset.problems, **{problem: len(own) for problem, own in self._faulty.items()}},
            problem_files=files,
            class_map=class_map,
            videos=videos,
        )


def _spreads(**columns: np.ndarray) -> dict[str, list[float]]:
    return {name: np.quantile(values, (0, 0.5, 1)).round(1).tolist() for name, values in columns.items() if len(values)}
