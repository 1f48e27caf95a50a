"""Targets that are partly clear and partly foggy, for the demo's detector: python -m benchmarks.accuracy.mixed

Each run has 400 steps and no second opinion, and is scored afterwards on both kinds of weather.
"""

import argparse
import contextlib
import io
import logging
import tarfile
from pathlib import Path

import numpy as np

import hf_daod
from benchmarks.machine import describe
from hf_daod.core.files import atomic
from hf_daod.recipe.demo.scenes import make_scene

STEPS = 400


def scenes(output: Path, foggy: int, clear: int) -> Path:
    """The foggy ones come first by name. The detector has learnt none of them."""
    if not (folder := output / f"{foggy}-foggy-{clear}-clear").exists():
        with atomic(folder) as draft:
            draft.mkdir()
            for index in range(foggy + clear):
                make_scene(np.random.default_rng([3, index]), index < foggy).image.save(draft / f"{index:04}.png")
    return folder


def as_tar(folder: Path) -> Path:
    if not (path := folder.with_suffix(".tar")).exists():
        with atomic(path) as draft, tarfile.open(draft, "w") as archive:
            for image in sorted(folder.iterdir()):
                archive.add(image, image.name)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    output = parser.parse_args().output
    logging.getLogger("hf_daod").addHandler(logging.NullHandler())
    source = output / "scenes-source"
    if not (source / "summary.json").exists():
        hf_daod.adapt("source_only", output=source)
    cases = {
        "a tar of 120 foggy scenes, then 680 clear ones": (as_tar(scenes(output, 120, 680)), [STEPS]),
        "the same as a folder": (scenes(output, 120, 680), [STEPS]),
        "two targets: 400 foggy scenes and 40 clear ones": ([scenes(output, 400, 0), scenes(output, 0, 40)], [STEPS]),
        "70% clear, after a trial of 2 steps": (scenes(output, 240, 560), [2, STEPS]),
    }

    def show(name: str, model: Path) -> None:
        clear, foggy = (hf_daod.evaluate(source / "scenes" / weather, model).AP50 for weather in ("clear", "foggy"))
        print(f"| {name} | {clear:.1f} | {foggy:.1f} |", flush=True)

    print(describe("cpu"), "\n| target | AP50 on clear scenes | in fog |\n|---|--:|--:|")
    show("the source detector", source)
    for number, (name, (target, lengths)) in enumerate(cases.items()):
        options = {"model": source, "target": target, "output": output / "mixed" / str(number), "report": False}
        # A trial that has been lengthened already can't be shortened again.
        for steps in lengths[-1:] if options["output"].exists() else lengths:
            with contextlib.redirect_stdout(io.StringIO()):
                hf_daod.adapt(steps=steps, teacher={"second_opinion": "none"}, **options)
        show(name, options["output"])


if __name__ == "__main__":
    main()
