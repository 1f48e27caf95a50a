"""When each frame of a video is shown, found from its packets without decoding any."""

from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from hf_daod.data.files.cache import Arrays, cached_arrays
from hf_daod.data.video.container import UnreadableVideo, opened, packets

_CACHE_FROM_BYTES = 256 << 20
_USUAL_RATE = 25  # frames a second, for a bare stream that states none
_MISSING_END = 0.25  # seconds by which a whole file may fall short of its stated length
_MOST_BETWEEN_PACKETS = 256  # bytes. More were skipped as damage, if frames are missing too.
_UNSTAMPED = np.iinfo(np.int64).min
_STATED_LENGTH = ("mov", "matroska", "flv", "asf")  # others' lengths are guessed, or count frames


@dataclass(frozen=True)
class Timeline:
    """A frame is known by its stamp: its time in the file's units, or its number if the file's times are unusable."""

    stamps: np.ndarray  # (frames,) int64, ascending
    keys: np.ndarray  # (keyframes,) int64, ascending: the stamps from which decoding can begin
    tick: float  # seconds for each unit of a stamp
    numbered: bool
    cut_off: bool
    damaged: bool  # as far as the container shows
    lead_in: int = 0  # keyframes by which decoding must begin earlier, where one doesn't give all frames after it

    @classmethod
    def of(cls, path: Path) -> "Timeline":
        large = path.is_file() and path.stat().st_size >= _CACHE_FROM_BYTES
        arrays = cached_arrays("frame times", [str(path)], lambda: _scan(path)) if large else _scan(path)
        fields: dict[str, Any] = {name: values if values.ndim else values.item() for name, values in arrays.items()}
        return cls(**fields)

    def times(self, stamps: np.ndarray) -> np.ndarray:
        """In seconds since the first frame."""
        return (stamps - self.stamps[0]) * self.tick

    def numbers(self, stamps: np.ndarray) -> np.ndarray:
        """From 0, in the order of showing."""
        return np.searchsorted(self.stamps, stamps)

    @property
    def seconds(self) -> float:
        """With the last frame shown as long as the average one."""
        return float(self.times(self.stamps[-1:])[0]) * (1 + 1 / max(1, len(self.stamps) - 1))

    def sampled(self, rate: float) -> np.ndarray:
        """The stamps of the first frame in each 1 / `rate` seconds that has one."""
        # Matroska rounds times to milliseconds, so a frame may seem just too early for its turn.
        turns = np.floor((self.times(self.stamps) + 0.001) * min(rate, 1e6))
        return self.stamps[np.diff(turns, prepend=-1) > 0]


class _Packets:
    """What a file's packets and headers tell. The rows index into `stamps`, which is in the order of decoding."""

    def __init__(self, container: InputContainer, stream: VideoStream) -> None:
        self.stamps, self.key_rows, self.trimmed_rows, self.corrupt_rows = (array("q") for _ in range(4))
        self.kind, self.tick = container.format.name.partition(",")[0], float(stream.time_base or 0)
        self.frame_seconds = 1 / float(stream.guessed_rate or _USUAL_RATE)
        # AVI stores no times of showing, and counts frames in place of a length.
        self.is_reordered = stream.codec_context.has_b_frames
        self.is_reordered_avi = self.kind == "avi" and self.is_reordered
        self.is_progressive = stream.codec_context.field_order in (0, 1)  # or unknown
        self.stated_frames = stream.frames if self.kind == "avi" else 0
        stated = (container.duration or 0) / av.time_base if self.kind in _STATED_LENGTH else 0
        ticks, own = [float(each.time_base or 0) for each in container.streams], stream.index
        end, reach, last_dts, self.skips_bytes = 0.0, 0, 0, False
        for packet in packets(container):  # of all streams, since sound may outlast the pictures
            if (pts := packet.pts) is not None:
                end = max(end, (pts + (packet.duration or 0)) * ticks[packet.stream_index])
            if self.kind in ("matroska", "avi") and (place := packet.pos):
                self.skips_bytes |= bool(reach) and place - reach > _MOST_BETWEEN_PACKETS
                reach = max(reach, place) + packet.size
            if packet.stream_index == own:
                self._add(packet)
                last_dts = packet.dts or 0
        self.is_short = max(stated - end, (self.stated_frames - last_dts - 2) * self.tick) > _MISSING_END

    def _add(self, packet: av.Packet) -> None:
        if packet.is_keyframe:
            self.key_rows.append(len(self.stamps))
        if packet.is_discard:  # by an edit list
            self.trimmed_rows.append(len(self.stamps))
        if packet.is_corrupt:
            self.corrupt_rows.append(len(self.stamps))
        self.stamps.append(_UNSTAMPED if packet.pts is None else packet.pts)


def _scan(path: Path) -> Arrays:
    with opened(path) as (container, stream):
        found = _Packets(container, stream)
    if not found.stamps:
        raise UnreadableVideo(path, "it holds no frames")
    stamps, starts = np.array(found.stamps), np.array(found.key_rows or [0])
    shown = np.arange(len(stamps)) >= starts[0]
    shown[found.trimmed_rows] = False
    if ends_in_a_packet := len(stamps) - 1 in found.corrupt_rows:
        shown[found.corrupt_rows.pop()] = False
    # Bare streams have no times, and those of recordings that were joined start again. A second field may lack one.
    unstamped = (stamps[starts] == _UNSTAMPED).any() or (stamps == _UNSTAMPED).mean() > 0.6
    repeats = found.is_progressive and len(np.unique(stamps[shown])) < shown.sum()
    is_guessed = found.is_reordered_avi or (repeats and found.kind == "mpeg")  # which stamps only some of its frames
    if numbered := is_guessed or unstamped or (np.diff(stamps[starts]) <= 0).any():
        stamps, repeats = np.arange(len(stamps)), False
    if not len(frames := np.unique(stamps[shown & (stamps >= stamps[starts[0]])])):
        raise UnreadableVideo(path, "it holds no whole frame")
    steps = np.diff(frames)
    lacks_frames = len(stamps) < found.stated_frames or (len(steps) and steps.max() > 1.5 * np.median(steps))
    return {
        "stamps": frames,
        "keys": stamps[starts],
        "tick": np.array(found.frame_seconds if numbered else found.tick),
        "numbered": np.array(numbered, bool),
        # Frames that follow a keyframe in the file may be shown before it, and need the one before.
        "lead_in": np.array(int(numbered and found.is_reordered)),
        "cut_off": np.array(found.is_short or ends_in_a_packet),
        "damaged": np.array(bool(found.corrupt_rows or repeats or (found.skips_bytes and lacks_frames))),
    }
