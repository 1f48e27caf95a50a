"""What `inspect` and a run tell of a video."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from statistics import mean
from typing import TYPE_CHECKING, cast

import numpy as np

from hf_daod.core.records import Dataset
from hf_daod.data.joining import parts_of

if TYPE_CHECKING:  # it loads FFmpeg
    from hf_daod.data.video.frames import VideoFrames

_QUICK_PIXELS = 2e9  # about 70 seconds of 720p, which decode in a few
_PLACES_JUDGED, _BUSY = (4, 36), 0.5  # a few places are enough if they keep this share of their frames


def is_quick_to_decode(videos: Sequence[Dataset]) -> bool:
    files = [cast("VideoFrames", each).video for each in videos]
    return sum(len(video.timeline.stamps) * prod(video.display.size) for video in files) <= _QUICK_PIXELS


@dataclass(frozen=True)
class VideoFacts:
    name: str
    seconds: float
    frames: int
    sampled: int
    still: int | None  # of the sampled frames, and dropped. None where the video wasn't decoded.

    @classmethod
    def of(cls, dataset: Dataset, decoded: bool) -> "VideoFacts":
        frames = cast("VideoFrames", dataset)
        timeline, still = frames.video.timeline, frames.still if decoded else None
        return cls(frames.video.name, round(timeline.seconds, 3), len(timeline.stamps), frames.size, still)

    def __str__(self) -> str:
        still = (
            "too long to look for still frames and damage" if self.still is None else f"{self.still:,} of them still"
        )
        return f"{self.name}: {self.seconds:,.1f} s, {self.frames:,} frames, {self.sampled:,} sampled; {still}"


def expected_images(dataset: Dataset) -> int | None:
    """Its size without still frames. For long video that is an estimate, from places all over it."""
    videos = [cast("VideoFrames", part) for part in parts_of(dataset) if hasattr(part, "kept_share")]
    if dataset.size is None or not videos:
        return dataset.size
    starts = np.cumsum([0, *(video.size for video in videos)])
    for count in _PLACES_JUDGED:
        places = ((np.arange(count) + 0.5) * starts[-1] / count).astype(int)
        owners = np.searchsorted(starts, places, "right") - 1
        share = mean(videos[own].kept_share(place - starts[own]) for own, place in zip(owners, places, strict=True))
        if share > _BUSY:
            break
    least = sum(min(own.size, math.ceil(own.video.timeline.seconds / 60) or 1) for own in videos)  # one a minute
    return dataset.size - int(starts[-1]) + max(least, round(share * int(starts[-1])))
