"""The time to open an hour of 720p video, and to sample frames beside the `ffmpeg` program.

    python benchmarks/video.py [--ffmpeg PATH]

Times are CPU seconds. Both sides decode on all cores, and give the same frames in RGB.
"""

import argparse
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from hf_daod.core.records import Dataset
from hf_daod.data.images.decoding import decode
from hf_daod.data.opening import check_images, open_dataset
from hf_daod.data.options import DataOptions

CLIP_SECONDS, FRAME_RATE = 12, 30
REPEATS = 3


def cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def frames_of(path: Path, **options) -> Dataset:
    return open_dataset(path, DataOptions(**options), labels=False)


def looped(ffmpeg: list[str], clip: Path, seconds: int) -> Path:
    path = clip.with_name(f"{seconds}.mp4")
    subprocess.run(
        [*ffmpeg, "-stream_loop", str(seconds // CLIP_SECONDS - 1), "-i", clip, "-c", "copy", path], check=True
    )
    return path


def time_opening(path: Path) -> None:
    for turn in ("the first time", "again"):
        wall, cpu = time.perf_counter(), cpu_seconds()
        check_images(dataset := frames_of(path))
        print(
            f"opening an hour ({path.stat().st_size / 1e9:.2f} GB, {dataset.size:,} sampled frames) {turn}: "
            f"{cpu_seconds() - cpu:.2f} s, {time.perf_counter() - wall:.2f} s by the clock, {peak_megabytes():.0f} MB"
        )
    cpu, places = cpu_seconds(), np.random.default_rng(0).integers(dataset.size, size=10)
    for place in places.tolist():
        decode(dataset[place])
    print(f"a frame at random: {(cpu_seconds() - cpu) / len(places):.2f} s")


def time_sampling(ffmpeg: list[str], path: Path, rate: int) -> None:
    chosen = ["-vf", rf"select=not(mod(n\,{FRAME_RATE // rate}))", "-fps_mode", "passthrough", "-pix_fmt", "rgb24"]
    ours, theirs = [], []
    for _ in range(REPEATS):
        start = cpu_seconds()
        count = sum(1 for record in frames_of(path, frame_rate=rate) if decode(record))
        ours.append((middle := cpu_seconds()) - start)
        subprocess.run([*ffmpeg, "-i", path, *chosen, "-f", "rawvideo", "-y", os.devnull], check=True)
        theirs.append(cpu_seconds() - middle)
    own, other = np.median(ours), np.median(theirs)
    print(f"{rate} a second, {count} frames: {own:.2f} s, ffmpeg {other:.2f} s, ratio {own / other:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ffmpeg", default="ffmpeg")
    ffmpeg = [parser.parse_args().ffmpeg, "-v", "error", "-nostdin"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HF_DAOD_CACHE"], clip = scratch, Path(scratch, "clip.mp4")
        pattern = f"testsrc2=size=1280x720:rate={FRAME_RATE}:duration={CLIP_SECONDS}"
        subprocess.run(
            [*ffmpeg, "-f", "lavfi", "-i", pattern, "-c:v", "libx264", "-preset", "veryfast", clip], check=True
        )
        time_opening(looped(ffmpeg, clip, 3600))
        short = looped(ffmpeg, clip, 2 * CLIP_SECONDS)
        for rate in (1, 5, FRAME_RATE):
            time_sampling(ffmpeg, short, rate)


if __name__ == "__main__":
    main()
