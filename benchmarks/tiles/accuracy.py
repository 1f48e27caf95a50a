"""Images alone, and pasted into sheets that are seen in tiles: python -m benchmarks.tiles.accuracy --pairs FOLDER"""

import argparse
import time
from pathlib import Path

import hf_daod
from benchmarks.machine import describe
from benchmarks.tiles.sheets import write_sheets
from hf_daod.data.opening import open_dataset

TILE = 128  # the side of the pairs' images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", default=["nuclei", "sky", "apples"])
    parser.add_argument("--gap", type=int, default=0, help="pixels of plain ground between the images")
    parser.add_argument("--steps", type=int, default=300, help="of adapt; 0 only evaluates")
    parser.add_argument("--output", type=Path, default=Path("runs/tiles"))
    options = parser.parse_args()
    print(describe("cpu"))
    for case in options.cases:
        model, target = (options.pairs / case / name for name in ("detector", "target"))
        folder, sheets = options.output / f"{case}-{options.gap}", {}
        for split in ("train", "val"):
            dataset = open_dataset(target, purpose=split)
            sheets[split] = write_sheets(list(dataset), dataset.classes, folder / split, options.gap)
        scores = {
            "alone": hf_daod.evaluate(target, model),
            "whole sheets": hf_daod.evaluate(sheets["val"], model),
            "tiles": hf_daod.evaluate(sheets["val"], model, tile=TILE),
        }
        start = time.process_time()
        if options.steps:
            length = {"steps": options.steps, "batch_size": 4}
            hf_daod.adapt(model=model, target=sheets["train"], output=folder / "run", tile=TILE, **length)
            scores["adapted, tiles"] = hf_daod.evaluate(sheets["val"], folder / "run")
            scores["adapted, alone"] = hf_daod.evaluate(target, folder / "run")
        cells = "; ".join(f"{name} {own.AP50:.1f}" for name, own in scores.items())
        print(f"{case} AP50: {cells}; adapted and scored in {time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
