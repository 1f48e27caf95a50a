"""A frame's own colours as 8-bit RGB."""

import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import ColorTrc, VideoReformatter

from hf_daod.data.images.pixels import stretch_of, stretched

Stretch = tuple[float, float]  # the values of 16 bits that become black and white

_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_BT709, _UNTAGGED, _BT2020 = 1, 2, 9  # FFmpeg's numbers for the matrix from YUV to RGB
_UNCONVERTED = {0: _BT709, 3: _BT709, 10: _BT2020, 12: _BT2020, 13: _BT2020}  # FFmpeg refuses these; the nearest
_LARGEST_SD = (1279, 576)  # width and height. Players take larger untagged video for BT.709, and this for BT.601.
_WHITE = 65535
_tone_mapping = threading.Lock()


@lru_cache(maxsize=64)
def _reformatter(*purpose: object) -> VideoReformatter:
    """One serves one thread, and keeps its tables while frames stay alike."""
    return VideoReformatter()


def converted(frame: av.VideoFrame, size: tuple[int, int], format: str, **settings: Any) -> np.ndarray:
    if not frame.format.is_rgb:
        is_hd = frame.colorspace == _UNTAGGED and (frame.width > _LARGEST_SD[0] or frame.height > _LARGEST_SD[1])
        frame.colorspace = _BT709 if is_hd else _UNCONVERTED.get(frame.colorspace, frame.colorspace)
    reformatter = _reformatter(threading.get_ident(), frame.width, frame.height, frame.color_trc, size, format)
    return reformatter.reformat(frame, *size, format, threads=1, **settings).to_ndarray()


@lru_cache(maxsize=8)
def _tone_mapper(size: str, format: str, matrix: int, range_: int) -> av.filter.Graph:
    """Its tables take seconds to make, so all threads share it."""
    graph = av.filter.Graph()
    source = f"video_size={size}:pix_fmt={format}:colorspace={matrix}:range={range_}:time_base=1/1:pixel_aspect=1/1"
    steps = {"buffer": source, "scale": "intent=perceptual:out_transfer=bt709:out_primaries=bt709", "format": "rgba"}
    graph.link_nodes(*(graph.add(name, own) for name, own in steps.items()), graph.add("buffersink")).configure()
    return graph


def _tone_mapped(frame: av.VideoFrame) -> np.ndarray:
    frame.colorspace = _BT2020 if frame.colorspace in (_UNTAGGED, *_UNCONVERTED) else frame.colorspace
    with _tone_mapping:
        graph = _tone_mapper(f"{frame.width}x{frame.height}", frame.format.name, frame.colorspace, frame.color_range)
        graph.push(frame)
        return graph.vpull().to_ndarray()


def is_deep(frame: av.VideoFrame) -> bool:
    """Whether its values may be measurements that fill only a part of their range, as a thermal camera's do."""
    return frame.format.components[0].bits > 8 and frame.color_trc not in _HDR


def _deep_values(frame: av.VideoFrame, size: tuple[int, int], interpolation: str = "BICUBIC") -> np.ndarray:
    """(height, width, 1 or 3) uint16."""
    is_grey = len(frame.format.components) < 3
    return np.atleast_3d(converted(frame, size, "gray16le" if is_grey else "rgb48le", interpolation=interpolation))


def stretch_for(frames: Iterable[av.VideoFrame]) -> Stretch | None:
    """As for one deep image that had all their values. None if the scale of their type shows them well."""
    occurs = np.zeros(_WHITE + 1, bool)
    for frame in frames:
        occurs[_deep_values(frame, (frame.width, frame.height))] = True
    stretch = stretch_of(np.flatnonzero(occurs))
    return None if stretch == (0, _WHITE) else stretch


def deep_pixels(frame: av.VideoFrame, size: tuple[int, int], stretch: Stretch, interpolation: str) -> np.ndarray:
    """(height, width, 1 or 3) uint8."""
    return stretched(np.arange(_WHITE + 1)[None], *stretch)[0][_deep_values(frame, size, interpolation)]


def as_rgbx(frame: av.VideoFrame, stretch: Stretch | None) -> np.ndarray:
    """(height, width, 4) uint8, as Pillow stores RGB."""
    size = frame.width, frame.height
    if stretch is not None:
        pixels = deep_pixels(frame, size, stretch, "BICUBIC")
        return pixels.take([0, 1, 2, 0], axis=2, mode="clip")
    return _tone_mapped(frame) if frame.color_trc in _HDR else converted(frame, size, "rgba", interpolation="BICUBIC")
