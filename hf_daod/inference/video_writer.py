"""Pictures of a video's frames, written as a video again."""

from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

_TICK = Fraction(1, 60_000)  # seconds
_LONE_FRAME = 1.0  # seconds for which a video's only picture is shown
_CODEC = "libx264" if "libx264" in av.codecs_available else "mpeg4"  # not every build of FFmpeg has the first
_QUALITY = {"libx264": {"crf": "20", "preset": "veryfast", "bf": "0"}, "mpeg4": {"b": "8M"}}


class VideoWriter:
    """An MP4 file in which each picture stands at its own time, until the next one's."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        self._container = av.open(path, "w", "mp4")
        stream = self._container.add_stream(_CODEC, options=_QUALITY[_CODEC])
        assert isinstance(stream, av.VideoStream)
        self._stream: av.VideoStream = stream
        self._codec = stream.codec_context
        self._codec.width, self._codec.height = (side + side % 2 for side in size)  # players need even sides
        self._codec.pix_fmt, self._codec.time_base = "yuv420p", _TICK
        self._codec.colorspace, self._codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        self._last, self._gap = -1, round(_LONE_FRAME / _TICK)

    def add(self, picture: Image.Image, time: float) -> None:
        """`time` is in seconds, and ascends."""
        codec = self._codec
        frame = av.VideoFrame.from_image(picture).reformat(
            codec.width, codec.height, "yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        stamp = max(self._last + 1, round(time / _TICK))
        self._gap, self._last = self._gap if self._last < 0 else stamp - self._last, stamp
        frame.pts, frame.time_base = stamp, _TICK
        self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._gap  # counts only for the last
            self._container.mux(packet)

    def close(self) -> None:
        with self._container:
            self._encode(None)
