"""predict's pictures: each image with its boxes, and a video for each video."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from hf_daod.core.drawing import draw
from hf_daod.core.records import Detections, Frame, Record
from hf_daod.data.images.decoding import decode

if TYPE_CHECKING:
    from hf_daod.inference.video_writer import VideoWriter

_LONGEST_STEM = 80


class Pictures:
    """A video's frames must come together, and in order."""

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        folder.mkdir()
        self._folder, self._classes = folder, classes
        self._writing: tuple[Path, VideoWriter] | None = None  # the video that is read, and its picture's writer

    def add(self, position: int, record: Record, found: Detections) -> None:
        picture = draw(decode(record), found.boxes, found.labels, self._classes, found.scores)
        if not isinstance(frame := record.image, Frame):
            picture.save(self._place(position, record.name, "jpg"), quality=90)
            return
        if self._writing is None or self._writing[0] != frame.video:
            from hf_daod.inference.video_writer import VideoWriter  # which loads FFmpeg

            self.close()
            self._writing = frame.video, VideoWriter(self._place(position, frame.video_name, "mp4"), picture.size)
        self._writing[1].add(picture, frame.time)

    def close(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing[1].close()

    def _place(self, position: int, name: str, suffix: str) -> Path:
        """Names come from label files and streams. The position keeps them apart, and no separator survives."""
        stem = re.sub(r"[^\w-]+", "_", PurePosixPath(name).stem, flags=re.ASCII)
        return self._folder / f"{position:06d}_{stem[-_LONGEST_STEM:]}.{suffix}"
