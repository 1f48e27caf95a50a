"""A small model of each family learns the demo's clear scenes, then adapts to fog: python -m benchmarks.families.fog"""

import argparse
import time
from pathlib import Path

import hf_daod
from benchmarks.families.models import SMALL, write_model
from benchmarks.machine import describe
from hf_daod.methods.adapt import TEACHER
from hf_daod.recipe.demo.scenes import write_scenes

# A random model needs a higher rate than fine-tuning does, also in its backbone. Adapting takes the defaults.
FROM_RANDOM = {
    "schedule": {"learning_rate": 1e-3, "drop_at": 0.85},
    "optimizer": {"slow_factor": 1},
    "source_view": {"crops": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=SMALL, default=list(SMALL))
    parser.add_argument("--output", type=Path, default=Path("runs/families"))
    parser.add_argument("--source_steps", type=int, default=600)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--second_opinion", default=TEACHER.second_opinion, help="or none")
    options = parser.parse_args()
    clear, foggy = options.output / "clear", options.output / "foggy"
    for folder in (clear, foggy):
        if not folder.exists():
            write_scenes(folder, foggy=folder == foggy)
    print(describe("cpu"))
    for family in options.families:
        folder, start = options.output / family, time.process_time()
        random = write_model(family, SMALL, ["unused"], folder / "random")
        source, adapted = folder / "source", folder / "adapted"
        hf_daod.adapt(
            "source_only", model=random, source=clear, output=source, steps=options.source_steps, **FROM_RANDOM
        )
        hf_daod.adapt(
            model=source,
            target=foggy,
            output=adapted,
            steps=options.steps,
            teacher={"second_opinion": options.second_opinion},
        )
        cells = {"clear": (clear, source), "fog": (foggy, source), "fog, adapted": (foggy, adapted)}
        scores = "; ".join(f"{name} {hf_daod.evaluate(*pair).AP50:.1f}" for name, pair in cells.items())
        print(f"{family} AP50: {scores}; in {time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
