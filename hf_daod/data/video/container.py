"""Open a video file and read its packets."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from hf_daod.core.errors import UserError

# FFmpeg goes by a file's content, and would follow a playlist that is named like a video to other files and hosts.
_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,asf,flv,ogg,mxf,nut,dhav,dv,ivf,yuv4mpegpipe,"
    "mpeg,mpegts,mpegvideo,m4v,h264,hevc,mjpeg,mpjpeg,jpeg_pipe",
}


class UnreadableVideo(UserError):
    """A file that gives no frame."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Can't read the video {path}: {reason}. Replace or remove it.")


def _container(path: Path) -> InputContainer:
    try:
        return av.open(path, container_options=_OPTIONS)
    except av.InvalidDataError:
        # A saved camera stream has HTTP's headers between its pictures, but FFmpeg trusts the suffix .mjpeg.
        return av.open(path, format="mpjpeg", container_options=_OPTIONS)


def moving_pictures(container: InputContainer) -> list[VideoStream]:
    return [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]


@contextmanager
def opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The file, and its largest moving picture."""
    try:
        container = _container(path)
    except OSError as error:
        raise UnreadableVideo(path, str(error.strerror)) from error
    except av.FFmpegError as error:
        reason = "it is no video, or lacks its index, as an MP4 or MOV file does whose recording or copying was cut off"
        raise UnreadableVideo(path, reason) from error
    with container:
        if not (streams := moving_pictures(container)):
            raise UnreadableVideo(path, "it holds only sound" if container.streams.audio else "it holds no pictures")
        if not (known := [each for each in streams if each.codec_context is not None]):
            raise UnreadableVideo(path, "its codec is unknown to FFmpeg")
        yield container, max(known, key=lambda each: each.codec_context.width * each.codec_context.height)


def packets(container: InputContainer, *streams: VideoStream) -> Iterator[av.Packet]:
    """Those with content, up to the end or to damage that can't be passed. Without `streams`, those of all."""
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except (av.FFmpegError, IndexError):  # PyAV's, when damage makes up a new stream
        return
