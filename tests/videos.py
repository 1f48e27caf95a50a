"""Small video files."""

from fractions import Fraction

import av
import numpy as np

RATE = 25
WIDTH, HEIGHT = 96, 64


def write_video(path, pictures, times=None, codec="libx264", options=None, rotation=0, rate=RATE, **settings):
    """`times` are in seconds. `settings` are the codec's, such as `pix_fmt`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    index_first = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", container_options=index_first) as container:
        stream = container.add_stream(codec, rate, {"g": "10"} | (options or {}))
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        tick = Fraction(1, rate if times is None else 1000)
        for name, value in ({"pix_fmt": "yuv420p", "time_base": tick, "thread_count": 1} | settings).items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = number if times is None else round(times[number] / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def counting(frames):
    """Pictures that show their own number, as eight bars from the lowest bit."""
    bits = (np.arange(frames)[:, None] >> np.arange(8) & 1).repeat(WIDTH // 8, 1)
    return np.broadcast_to((30 + 190 * bits).astype(np.uint8)[:, None, :, None], (frames, HEIGHT, WIDTH, 3))


def number_in(image):
    return int((np.asarray(image)[HEIGHT // 2, WIDTH // 16 :: WIDTH // 8, 1] > 128) @ (1 << np.arange(8)))
