"""A folder's videos, sampled at one rate, joined to its images."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hf_daod.data.cleaning import FILES_NAMED
from hf_daod.data.files.kinds import UNREADABLE_VIDEOS
from hf_daod.data.files.tree import Tree
from hf_daod.data.indexed import FileDataset, IndexedDataset
from hf_daod.data.joining import Concatenated
from hf_daod.data.options import DataOptions
from hf_daod.data.video.container import UnreadableVideo
from hf_daod.data.video.frames import Video, VideoFrames

logger = logging.getLogger(__name__)

_USUAL_RATE = 1  # frames a second
_ENOUGH_IMAGES = 1000  # short footage is sampled faster, until the data has so many


def with_videos(images: FileDataset, paths: Sequence[str], tree: Tree, options: DataOptions) -> IndexedDataset:
    """`images` may be empty. A video that gives no frame is counted as a problem, unless nothing else is there."""
    videos, failures = [], {}
    for path in paths:
        try:
            videos.append(Video(Path(path), tree.name_of(path)))
        except UnreadableVideo as error:
            failures[tree.name_of(path)] = error
    if failures:
        if not videos and not images.size:
            raise next(iter(failures.values()))
        images.problems = {**images.problems, UNREADABLE_VIDEOS: len(failures)}
        images.problem_files = {**images.problem_files, UNREADABLE_VIDEOS: list(failures)[:FILES_NAMED]}
    if not videos:
        return images
    seconds = sum(video.timeline.seconds for video in videos)
    rate = options.frame_rate or max(_USUAL_RATE, (_ENOUGH_IMAGES - images.size) // max(seconds, 1e-3))
    parts: list[IndexedDataset] = [images]
    first_id = images.size + 1
    for video in videos:
        parts.append(VideoFrames(video, rate, options.still_frames != "keep", first_id))
        first_id += parts[-1].size
    dataset = Concatenated(tree.location.name if tree.is_file else images.name, parts, [""] * len(parts))
    dataset.splits = dict.fromkeys(images.splits)
    taken, frames = dataset.size - images.size, sum(len(video.timeline.stamps) for video in videos)
    how = "all frames" if taken == frames else f"{taken:,} of {frames:,} frames, at most {rate:g} a second"
    still = "" if options.still_frames == "keep" else ", less those in which nothing changes"
    logger.info("%s has %.1f s of video. Taking %s%s.", dataset.name, seconds, how, still)
    return dataset
