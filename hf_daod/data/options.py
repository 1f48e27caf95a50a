"""How to read a dataset."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DataOptions:
    """How to read a dataset. Most need none of these."""

    split: str | None = None
    """The split to read; `val+test` joins two."""
    format: str | None = None
    """The format, for a folder that fits several."""
    filter: str | None = None
    """Keep the images with these attributes, as in `timeofday=daytime`; commas join conditions."""
    fog: float | None = None
    """Foggy Cityscapes' density: 0.005, 0.01 or 0.02. 0 takes the clear images."""
    images: str | None = None
    """The folder of the images, when they lie apart from their annotation file."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit."""
    subset: str | None = None
    """A Hub dataset's configuration."""
    image_column: str | None = None
    """The column of the images in a Hub or parquet dataset."""
    objects_column: str = "objects"
    """The column of the objects."""
    box_column: str = "bbox"
    """The objects' field that holds the boxes."""
    category_column: str = "category"
    """The objects' field that holds the classes."""
    box_format: Literal["xywh", "xyxy", "relative_xywh", "relative_xyxy", "relative_cxcywh"] | None = None
    """The boxes' convention in a stream or a metadata.jsonl, where the values don't tell, or in an odd COCO file."""
    class_names: tuple[str, ...] | None = None
    """A stream's or a metadata.jsonl's classes in the order of their numbers from 0, where it doesn't declare them."""
    frame_rate: float | None = None
    """Frames to take from each second of video. By default 1, or more from short footage. 0 leaves videos out."""
    still_frames: Literal["drop", "keep"] | None = None
    """Frames in which nothing has changed. By default they are dropped, except by predict."""
