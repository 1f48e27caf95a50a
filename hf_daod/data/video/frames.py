"""A video's sampled frames as a dataset, without those in which nothing has changed."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import av
import numpy as np
from PIL import Image

from hf_daod.core.records import Frame, Record
from hf_daod.data.files.kinds import VIDEO
from hf_daod.data.images.decoding import MAX_PIXELS, UnreadableImage
from hf_daod.data.indexed import IndexedDataset
from hf_daod.data.video.colours import Stretch, stretch_for
from hf_daod.data.video.container import UnreadableVideo, moving_pictures, opened
from hf_daod.data.video.decoding import decoded, sound
from hf_daod.data.video.pictures import Display
from hf_daod.data.video.timeline import Timeline

logger = logging.getLogger(__name__)

CUT_OFF = "videos that are cut off, read as far as they go"
DAMAGED = "videos with damage, whose frames may be smeared or missing"
OTHER_TRACKS = "videos with several picture tracks, of which only the first largest is read until they are saved apart"

_CHANGE = 9  # of 255, in one cell's brightness or colour. Noise and compression stay below it.
# Frames are judged a stretch at a time, so that a verdict needs only so many seconds decoded.
_STRETCH = 10
_STRETCHES_TO_A_KEPT_FRAME = 6  # whatever it shows, since dusk comes too slowly to count as a change
_KEYFRAMES_TRIED = 16  # for a first frame
_FRAMES_FOR_A_STRETCH = 16  # of deep values
_MOST_LEADING_FRAMES = 8  # which follow a keyframe in the file, and are shown before it


class Video:
    """A file that has given a frame."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.timeline = path, name, Timeline.of(path)
        with opened(path) as (container, stream):
            aspect, codec = stream.sample_aspect_ratio, stream.codec_context
            self.has_other_tracks = len(moving_pictures(container)) > 1
            if codec.width * codec.height > MAX_PIXELS:
                raise UnreadableVideo(path, f"its frames are past the limit of {MAX_PIXELS:,} pixels")
        stamps = self.timeline.stamps
        tried = np.unique(np.maximum(self.timeline.keys[:_KEYFRAMES_TRIED], stamps[0]))
        with closing(decoded(path, self.timeline, tried)) as frames:
            found = (pair for pair in zip(tried.tolist(), map(sound, frames), strict=True) if pair[1] is not None)
            start, first = next(found, (0, None))
        if first is None:
            raise UnreadableVideo(path, "none of its first frames can be decoded")
        self.start: int = start  # the stamp of the first frame that can be read
        self.display = Display.of(first, aspect, self._stretch)
        self.is_damaged = bool(self.timeline.damaged or self.start > stamps[0])
        # Frames that are counted from a keyframe may run out before the last numbers, without any damage.
        self.sure_until = stamps[-1] - _MOST_LEADING_FRAMES * self.timeline.numbered
        later = self.timeline.keys[self.timeline.keys > self.start][:2]
        if len(later) and not any(map(sound, decoded(path, self.timeline, later))):
            self.timeline = replace(self.timeline, lead_in=1)  # intra refresh, as low-latency cameras use

    def _stretch(self) -> Stretch | None:
        """From frames all over the video, so that a scene that warms up stays in range."""
        stamps = self.timeline.stamps[self.timeline.stamps >= self.start]
        spread = np.unique(stamps[np.linspace(0, len(stamps) - 1, _FRAMES_FOR_A_STRETCH).round().astype(int)])
        return stretch_for(filter(None, map(sound, decoded(self.path, self.timeline, spread))))


class VideoFrames(IndexedDataset):
    """`size` counts the sampled frames. Which of them are still is found as they are read."""

    def __init__(self, video: Video, rate: float, drops_still: bool, first_id: int) -> None:
        self.video, self.drops_still, self._first_id = video, drops_still, first_id
        stamps = video.timeline.sampled(rate)
        self._stamps = np.union1d(stamps[stamps > video.start], [video.start])  # so that one is sure to be readable
        self._times = video.timeline.times(self._stamps)
        self._stretches = (self._times // _STRETCH).astype(int)
        self._verdicts = np.zeros(len(self._stamps), np.int8)  # 1 for kept, -1 for dropped, 0 until judged
        self.name, self.format, self.size = video.path.name, VIDEO, len(self._stamps)
        self.classes, self.category_ids = (), ()
        self.problems: dict[str, int] = {}
        self.problem_files: dict[str, list[str]] = {}
        self.still = 0  # frames that the last pass in order dropped
        for problem in [CUT_OFF] * video.timeline.cut_off + [DAMAGED] * video.is_damaged:
            self._note(problem)
        if video.has_other_tracks:
            self._note(OTHER_TRACKS)

    def __getitem__(self, index: int) -> Record:
        return self._record(index, None)

    def __iter__(self) -> Iterator[Record]:
        self.still = 0
        for index, frame, kept in self._judged(np.arange(self.size), threads=True):
            if kept:
                yield self._record(index, frame)
            self.still += frame is not None and not kept

    def is_dropped(self, index: int) -> bool:
        """The same whichever frames were asked for before, and so on every process and after resuming."""
        if not self._verdicts[index]:
            own = np.flatnonzero(self._stretches == self._stretches[index]) if self.drops_still else np.array([index])
            earlier = self._stretches[own[0] - 1] if own[0] and self.drops_still else None
            before = np.flatnonzero(self._stretches == earlier)[:1]
            for judged, _, kept in self._judged(np.concatenate([before, own]), threads=False):
                if judged >= own[0]:
                    self._verdicts[judged] = 1 if kept else -1
        return bool(self._verdicts[index] < 0)

    def kept_share(self, index: int) -> float:
        """Of the frames in this one's stretch."""
        own = np.flatnonzero(self._stretches == self._stretches[index]).tolist()
        return 1 - mean(map(self.is_dropped, own)) if self.drops_still else 1

    def _judged(self, indices: np.ndarray, threads: bool) -> Iterator[tuple[int, av.VideoFrame | None, bool]]:
        """Each frame, and whether it is kept.

        A stretch's first frame is compared with the first of the stretch before. The others are compared with the last
        that was kept, and not with their neighbours, so that slow movement adds up.
        """
        stretch, opening, reference = -_STRETCHES_TO_A_KEPT_FRAME, None, None
        with closing(decoded(self.video.path, self.video.timeline, self._stamps[indices], threads)) as frames:
            for index, given in zip(indices.tolist(), frames, strict=True):
                frame = sound(given)
                if frame is None and (given is not None or self._stamps[index] <= self.video.sure_until):
                    self._warn_of_damage(index)
                if not self.drops_still:
                    yield index, frame, frame is not None
                    continue
                cells = None if frame is None else self.video.display.cells(frame)
                before, stretch = stretch, self._stretches[index]
                if stretch != before:
                    due = stretch // _STRETCHES_TO_A_KEPT_FRAME != before // _STRETCHES_TO_A_KEPT_FRAME
                    kept = _has_changed(None if due else opening, cells)
                    opening = reference = cells
                elif kept := _has_changed(reference, cells):
                    reference = cells
                yield index, frame, kept

    def _record(self, index: int, frame: av.VideoFrame | None) -> Record:
        time, video = round(float(self._times[index]), 6), self.video
        pixels = partial(self._fetch, index) if frame is None else partial(video.display.show, frame)
        image = Frame(video.path, video.name, time, int(video.timeline.numbers(self._stamps[index])), pixels)
        return Record(f"{video.name}#t={time:.3f}", self._first_id + index, image, None, size=video.display.size)

    def _fetch(self, index: int) -> Image.Image:
        try:
            (frame,) = map(sound, decoded(self.video.path, self.video.timeline, self._stamps[index : index + 1]))
        except UnreadableVideo as error:
            raise UnreadableImage(str(error)) from error
        if frame is None:
            raise UnreadableImage(f"The video {self.video.name} is damaged at {self._times[index]:.1f} s.")
        return self.video.display.show(frame)

    def _note(self, problem: str) -> None:
        self.problems[problem], self.problem_files[problem] = 1, [self.video.name]

    def _warn_of_damage(self, index: int) -> None:
        if DAMAGED not in self.problems:
            self._note(DAMAGED)
            logger.warning(
                "The video %s is damaged at %.1f s. Damaged frames are left out, and the next may be smeared.",
                *(self.video.name, self._times[index]),
            )


def _has_changed(before: np.ndarray | None, now: np.ndarray | None) -> bool:
    """None stands for no frame."""
    if before is None or now is None:
        return now is not None
    return bool((np.maximum(before, now) - np.minimum(before, now)).max() > _CHANGE)
