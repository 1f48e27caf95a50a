"""What every reader yields. Boxes here are corners in pixels of the image as a viewer shows it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from PIL import Image

Cursor = Any  # A place in an endless stream, made of plain JSON values.
CONFIDENT = 0.3  # the score from which a detection is shown. Focal loss leaves many right ones below the usual 0.5.
PLACEHOLDER = "N/A"  # DETR's name for each id that COCO leaves unused. It is no class.
EVERY_CLASS = -1  # The label of a crowd region that holds for all classes, as KITTI's DontCare does.


@dataclass(frozen=True)
class Annotations:
    """The objects of one image."""

    boxes: np.ndarray  # (n, 4) float64: x1, y1, x2, y2; width is x2 - x1
    labels: np.ndarray  # (n,) int64, into the dataset's classes; a crowd region may have EVERY_CLASS
    crowd: np.ndarray  # (n,) bool: never trained on, and a region to ignore in scoring
    difficult: np.ndarray  # (n,) bool: trained on, and neither a hit nor a miss in scoring
    areas: np.ndarray  # (n,) float64, square pixels: the file's own where it has one


@dataclass(frozen=True)
class Detections:
    """What a detector found in one image. Boxes are in pixels, or relative to the image where a function says so."""

    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2
    labels: np.ndarray  # (n,) int64
    scores: np.ndarray  # (n,) from 0 to 1

    @classmethod
    def from_rows(cls, rows: ArrayLike) -> "Detections":
        """From rows of x1, y1, x2, y2, label and score."""
        table = np.asarray(rows, np.float32).reshape(-1, 6)
        return cls(table[:, :4], table[:, 4].astype(np.int64), table[:, 5])

    @classmethod
    def from_bytes(cls, rows: bytes) -> "Detections":
        return cls.from_rows(np.frombuffer(rows, "<f4").copy())

    def to_bytes(self) -> bytes:
        return self.rows().astype("<f4").tobytes()

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in ("boxes", "labels", "scores")))

    def rows(self) -> np.ndarray:
        return np.column_stack([self.boxes, self.labels, self.scores]).astype(np.float32)

    def only(self, kept: np.ndarray) -> "Detections":
        return Detections(self.boxes[kept], self.labels[kept], self.scores[kept])

    def by_image(self, owners: np.ndarray, rows: np.ndarray, images: int) -> list["Detections"]:
        """These `rows` of many images' detections, for each image. `owners` (n,) is the image of every row."""
        rows = rows[np.argsort(owners[rows], kind="stable")]
        return list(map(self.only, np.split(rows, np.searchsorted(owners[rows], np.arange(1, images)))))

    def above(self, thresholds: float | np.ndarray) -> "Detections":
        """One threshold, or one for each class."""
        return self.only(self.scores > (thresholds[self.labels] if isinstance(thresholds, np.ndarray) else thresholds))

    def mirrored(self) -> "Detections":
        """In the mirror image. Boxes must be relative."""
        boxes = self.boxes[:, [2, 1, 0, 3]]
        boxes[:, ::2] = 1 - boxes[:, ::2]
        return Detections(boxes, self.labels, self.scores)

    def __len__(self) -> int:
        return len(self.scores)


@dataclass(frozen=True)
class Frame:
    """One picture of a video."""

    video: Path
    video_name: str  # its path inside the dataset
    time: float  # seconds since the video's first frame
    number: int  # from 0, as OpenCV and CVAT count
    pixels: "Callable[[], Image.Image]" = field(compare=False)  # in RGB, as a player shows it


@dataclass(frozen=True)
class Record:
    """One image, not yet decoded."""

    name: str  # path inside the dataset, with forward slashes
    id: int | str  # the annotation file's own id, or else the position from 1
    # A file, its content, a function that fetches that, a frame, or a caller's image in upright RGB.
    image: "Path | bytes | Callable[[], bytes] | Frame | Image.Image"
    annotations: Annotations | None  # None when the data has no labels or was opened without them
    external: Detections | None = None  # another model's detections on a target image, with boxes relative to it
    size: tuple[int, int] | None = None  # width and height, where opening the labels has told them

    @property
    def key(self) -> str:
        """A table's rows may share a name, as the frames of two cameras do. A file's path is its own."""
        return f"{self.name} {xxhash.xxh3_64_hexdigest(self.image)}" if isinstance(self.image, bytes) else self.name


class Dataset(ABC):
    """One split of a dataset, on disk or streamed."""

    name: str  # safe to publish: a Hub id or a folder's last part, never a path
    format: str
    classes: tuple[str, ...]  # empty without labels
    category_ids: tuple[int | str, ...]  # the file's own id of each class, or else its position from 1
    size: int | None  # images; None for a stream of unknown length
    revision: str | None = None  # a stream's commit, or a checksum of its files' names and sizes
    splits: Mapping[str, int | None] = MappingProxyType({})  # images of each split that was read, where it has splits
    problems: Mapping[str, int] = MappingProxyType({})  # how often each flaw was met; a stream counts as it is read
    # The first files that a problem concerns, by their path inside the data. They may be private, unlike the counts.
    problem_files: Mapping[str, Sequence[str]] = MappingProxyType({})
    is_shuffled_whole = False  # by `endless`. A stream shuffles only a few blocks at a time.

    def targets(self) -> "Sequence[Dataset]":
        """Where several --targets were joined: each by itself, with its records as they are here."""
        return ()

    def image_folders(self) -> list[Path]:
        """The local folders in which its images lie."""
        return []

    def missing_images(self) -> list[Path]:
        """The image files that the data lists and that don't exist. A stream can't tell beforehand."""
        return []

    @abstractmethod
    def __iter__(self) -> Iterator[Record]:
        """Every image once, always in the same order."""

    @abstractmethod
    def endless(
        self, seed: int, cursor: Cursor = None, shard: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Record, Cursor]]:
        """Shuffled passes without end, each record with the cursor that resumes just after it.

        The order depends on `seed` and `shard` alone. With `shard=(i, n)`, the n streams cover a pass without overlap.
        """
