"""Decode the wanted frames of a video, and as few others as they need.

Decoding starts afresh at each keyframe, so damage doesn't spread past one, and frames between the wanted are spared.
"""

from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, groupby
from pathlib import Path

import av
import numpy as np

from hf_daod.data.video.container import opened, packets
from hf_daod.data.video.timeline import Timeline

_SEEK_MARGINS = (0, 2, 30)  # seconds. In an MPEG stream, a seek may land past the keyframe.
_LONGEST_REORDERING = 32  # packets after the next keyframe that may still be shown before it

_Stamped = tuple[int | None, av.Packet]


def decoded(
    path: Path, timeline: Timeline, stamps: np.ndarray, threads: bool = False
) -> Generator[av.VideoFrame | None, None, None]:
    """One for each of the ascending stamps, or None where the file is too damaged to give it."""
    with ExitStack() as stack:
        reader = _Reader(path, timeline, stack, threads)
        stamp, frame = -np.inf, None
        for key, group in groupby(map(int, stamps), lambda stamp: np.searchsorted(timeline.keys, stamp, "right") - 1):
            wanted = list(group)
            if not reader.runs_into(int(key)):
                found, stamp = reader.frames(int(key), wanted), -np.inf
            for own in wanted:
                while stamp < own:
                    stamp, frame = next(found, (np.inf, None))
                # Where fields are coded apart, the stamp may be a second field's.
                fits = frame is not None and (stamp == own or frame.interlaced_frame)
                yield frame if fits else None


def sound(frame: av.VideoFrame | None) -> av.VideoFrame | None:
    """None also for a frame that the decoder has patched up."""
    return None if frame is None or frame.is_corrupt else frame


class _Reader:
    """Keeps its place in the file from one keyframe to the next."""

    def __init__(self, path: Path, timeline: Timeline, stack: ExitStack, threads: bool) -> None:
        self._path, self._timeline, self._stack, self._threads = path, timeline, stack, threads
        self._runs_on = timeline.numbered and bool(timeline.lead_in)
        self._open()

    def _open(self) -> None:
        self._stack.close()
        self._container, self._stream = self._stack.enter_context(opened(self._path))
        codec = self._stream.codec_context
        codec.thread_type, codec.thread_count = ("AUTO", 0) if self._threads else ("SLICE", 1)
        self._read_on()
        self._passed = -1  # the number of the last keyframe that was read

    def runs_into(self, key: int) -> bool:
        """Whether the frames being given go on to this keyframe's, which a new start would have to go back for."""
        return self._runs_on and self._passed >= max(0, key - self._timeline.lead_in)

    def _read_on(self) -> None:
        """From the file's present place."""
        self._unread = enumerate(packets(self._container, self._stream))
        self._put_back: deque[_Stamped] = deque()
        self._overrun: list[_Stamped] = []  # read from the next keyframe on, and so needed again

    def _next(self) -> _Stamped | None:
        if self._put_back:
            return self._put_back.popleft()
        number, packet = next(self._unread, (0, None))
        return None if packet is None else (number if self._timeline.numbered else packet.pts, packet)

    def _reach(self, key: int) -> av.Packet | None:
        """Read on to a keyframe's packet, unless a later keyframe comes first."""
        wanted = self._timeline.keys[key]
        for stamp, packet in iter(self._next, None):
            if stamp == wanted or (packet.is_keyframe and stamp is not None and stamp > wanted):
                return packet if stamp == wanted else None
        return None

    def _keyframe(self, key: int) -> av.Packet | None:
        self._put_back.extendleft(reversed(self._overrun))
        self._overrun = []
        ahead = key == self._passed + 1 or (key > self._passed and self._timeline.numbered)
        if ahead and (packet := self._reach(key)) is not None:
            return packet
        # Just after a seek, a program stream's packet is cut anywhere, and a Dahua recording's time is a guess.
        needs_run_up = self._container.format.name in ("mpeg", "dhav")
        for margin in () if self._timeline.numbered else _SEEK_MARGINS[needs_run_up:]:
            with suppress(av.FFmpegError):
                place = int(self._timeline.keys[key] - margin / self._timeline.tick)
                self._container.seek(place, stream=self._stream)
                self._read_on()
                if (packet := self._reach(key)) is not None:
                    return packet
        self._open()
        return self._reach(key)

    def frames(self, key: int, wanted: list[int]) -> Iterator[tuple[float, av.VideoFrame | None]]:
        """Stamped frames from a keyframe on, in the order of showing, among them the wanted ones."""
        begin = max(0, key - self._timeline.lead_in)
        if (first := self._keyframe(begin)) is None:
            return
        start, self._passed = int(self._timeline.keys[begin]), key
        self._put_back.appendleft((start, first))
        self._stream.codec_context.flush_buffers()
        if self._runs_on:
            yield from self._counted(self._decode(self._to_the_end()))
        elif self._timeline.numbered:
            yield from enumerate(self._decode(self._needed(key, wanted)), start)
        else:
            yield from ((own.pts, own) for own in self._decode(self._needed(key, wanted)) if own.pts is not None)

    def _key_of(self, stamp: int | None) -> int:
        return int(np.searchsorted(self._timeline.keys, stamp or 0, "right")) - 1

    def _to_the_end(self) -> Iterator[av.Packet]:
        """Each is stamped with its number, which the decoder hands on to its frame."""
        for number, packet in iter(self._next, None):
            packet.pts, self._passed = number, self._key_of(number)
            yield packet

    def _counted(self, frames: Iterable[av.VideoFrame]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Afresh among the packets of each keyframe, so that a lost frame doesn't move all later ones."""
        counts = Counter[int]()
        for frame in frames:
            yield int(self._timeline.keys[key := self._key_of(frame.pts)]) + counts[key], frame
            counts[key] += 1

    def _needed(self, key: int, wanted: list[int]) -> Iterator[av.Packet]:
        """Up to the last wanted packet, if packets and frames correspond."""
        codec, left = self._stream.codec_context, set(wanted)
        following = self._timeline.keys[key + 1 : key + 2].tolist()
        exact = not self._timeline.numbered and codec.field_order in (0, 1)  # unknown or progressive
        for stamp, packet in iter(self._next, None):
            if self._overrun or stamp in following:
                self._overrun.append((stamp, packet))
                if len(self._overrun) > _LONGEST_REORDERING:
                    return
            if exact and codec.name == "h264":  # other codecs' marks don't prove that no frame refers to this one
                codec.skip_frame = "DEFAULT" if stamp in left else "NONREF"
            yield packet
            left.discard(stamp)  # type: ignore[arg-type]
            if exact and not left:
                return

    def _decode(self, needed: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        for packet in chain(needed, [None]):  # None asks for the frames that the decoder holds back
            try:
                yield from self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                continue  # the frame is missed, and counted then
