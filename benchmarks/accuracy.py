"""AP50 of every method under several changes of domain: python -m benchmarks.accuracy --blood FOLDER

FOLDER holds the blood pair: `pbc/`, `bccd/` and `pbc_detector/`. Without it only the generated scenes run. Each cell
is an ordinary run below --output, so the same command resumes, and prints the table at once when all are there.
"""

import argparse
import contextlib
import io
import json
import logging
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch

import hf_daod
from benchmarks.baseline import PlainDru
from benchmarks.machine import describe
from benchmarks.shifts import write_shifted
from hf_daod.data.loader import Loader
from hf_daod.data.opening import open_dataset
from hf_daod.data.scenes import write_scenes
from hf_daod.data.views import View
from hf_daod.files import atomic, write_text
from hf_daod.modeling.storage import load_model

NOT_IN_NAMES = r"\W+"
_PLAIN = "plain-dru.json"
_TEACHING = {"stages": "teaching", "mae": {"until": 0.4}}
# Each row's recipe and options. The last one alone trains on the target's labels.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "paper MT": ("mean_teacher", {"config": "paper"}),
    "paper DRU": ("dru", {"config": "paper"}),
    "paper MRT": ("mrt", {"config": "paper", **_TEACHING}),
    "our DRU": ("dru", {}),
    "our MRT": ("mrt", _TEACHING),
    "labels": ("source_only", {"schedule": {"drop_at": 0.8, "dropout": 0}, "source_view": {"crops": False}}),
}
# Our DRU without one ingredient, and under abuse.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "no calibration": ("dru", {"teacher": {"calibrate": False}}),
    "one look": ("dru", {"teacher": {"looks": "whole"}}),
    "paper's step": ("dru", {"dru": {"masked_view": True, "teacher_interval": None}, "teacher": {"threshold": 0.3}}),
    "10x steps": ("dru", {"steps": 2000}),
    "10x rate": ("dru", {"schedule": {"learning_rate": 2e-3}}),
    "MRT, 10x rate": ("mrt", {"schedule": {"learning_rate": 2e-3}, **_TEACHING}),
}


@dataclass(frozen=True)
class Case:
    family: str  # "scenes" or "blood"
    shift: str
    tuned: bool  # whether the defaults were chosen with it in view
    steps: int
    seeds: int
    row_seeds: dict[str, int] = field(default_factory=dict)  # for the rows that have another number
    variants: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.family} {self.shift}"


_ABUSE = ("10x steps", "10x rate", "MRT, 10x rate")
_ABLATIONS = ("no calibration", "one look", "paper's step")
CASES = [
    Case("blood", "pair", True, 300, 1, {"paper DRU": 2, "paper MRT": 2, "our DRU": 3}),
    Case("scenes", "fog", True, 200, 2, variants=_ABLATIONS + _ABUSE),
    Case("scenes", "none", True, 200, 1, variants=_ABUSE),
    Case("scenes", "noise", True, 200, 1, variants=_ABLATIONS),
    Case("scenes", "negative", True, 200, 1),  # the source detector finds almost nothing
    *(Case("scenes", shift, False, 200, 1) for shift in ("night", "rain", "compression", "glare")),
    *(Case("blood", shift, False, 60, 1) for shift in ("blur", "darkness", "cast", "noise")),
]


def prepare(case: Case, output: Path, blood: Path) -> dict[str, Any]:
    """Write what the case lacks, and give its model and data."""
    if case.family == "blood":
        model, source, given = blood / "pbc_detector", blood / "pbc", {"pair": blood / "bccd"}
    else:
        model, source = output / "scenes-source" / "model", output / "data" / "scenes-clear"
        given = {"none": source, "fog": output / "data" / "scenes-fog"}
        for folder in given.values():
            if not folder.exists():
                with atomic(folder) as draft:
                    write_scenes(draft, foggy=folder != source)
        if not (model.parent / "summary.json").exists():
            hf_daod.adapt("source_only", output=model.parent)  # the demo's detector
    target = given.get(case.shift) or output / "data" / f"{case.family}-{case.shift}"
    if not target.exists():
        write_shifted(source, case.shift, target)
    split = "val+test" if case.shift == "pair" else "val"
    return {"model": model, "source": source, "target": target, "val": target, "val_options": {"split": split}}


def run_cell(row: str, options: dict[str, Any], folder: Path) -> None:
    torch.set_num_threads(1)
    logging.getLogger("hf_daod").addHandler(logging.NullHandler())
    recipe, own = (ROWS | VARIANTS)[row]
    data = {"mrt": {}, "source_only": {"source": options["target"], "target": None}}.get(recipe, {"source": None})
    quiet = {"log_with": "none", "workers": 0, "evaluate_every": 0 if row == "labels" or "paper" in row else None}
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        summary = hf_daod.adapt(recipe, **options | data | quiet | own, batch_size=4, output=folder)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    before, after = (summary["scores"][when]["AP50"] for when in ("before", "after"))
    best = max(before, after, *(line["val/teacher_AP50"] for line in lines if "val/teacher_AP50" in line))
    result = {"before": before, "after": after, "best": best, "seconds": time.process_time() - start}
    write_text(folder / "result.json", json.dumps(result))
    for checkpoint in (folder / "checkpoints").iterdir():
        checkpoint.unlink()
    print(f"{folder.parent.name}/{folder.name}: {before:.1f} to {after:.1f} in {result['seconds']:.0f} s", flush=True)


def time_plain_dru(data: dict[str, Any], steps: int, file: Path) -> None:
    """CPU seconds a step of the plain baseline, on a case's own model and images."""
    torch.set_num_threads(1)
    stock, preprocessing = load_model(data["model"])
    images, views = open_dataset(data["target"], labels=False), {"target": View(strong=True, mask_block=16)}
    loop = PlainDru(stock, alpha=0.98)
    draws = Loader({"target": images}, views, preprocessing, 4, (0,), torch.device("cpu")).draws({})
    start = time.process_time()
    for _ in range(steps):
        loop.step(next(draws).batches[0])
    write_text(file, json.dumps({"steps": steps, "seconds": time.process_time() - start}))


def cells(case: Case, rows: list[str], output: Path) -> dict[tuple[str, int], Path]:
    seeds = {row: case.row_seeds.get(row, case.seeds) for row in ROWS} | dict.fromkeys(case.variants, 1)
    folder = output / case.name.replace(" ", "-")
    return {
        (row, seed): folder / f"{re.sub(NOT_IN_NAMES, '-', row)}-{seed}"
        for row in rows
        for seed in range(seeds.get(row, 0))
    }


def show(cases: list[Case], rows: list[str], output: Path) -> None:
    results: dict[str, dict[str, list[dict[str, float]]]] = {case.name: {} for case in cases}
    for case in cases:
        for (row, _), folder in cells(case, rows, output).items():
            results[case.name].setdefault(row, []).append(json.loads((folder / "result.json").read_bytes()))
    for columns in ([row for row in rows if row in group] for group in (ROWS, VARIANTS)):
        print(f"\n| case | source | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
        for case in cases:
            own = results[case.name]
            if own.keys() & columns:
                values = (", ".join(f"{run['after']:.1f}" for run in own.get(row, [])) for row in columns)
                source = next(iter(own.values()))[0]["before"]
                print(f"| {case.name}{' (tuned)' * case.tuned} | {source:.1f} | {' | '.join(values)} |")
    print()
    for row in (row for row in rows if row in ROWS):
        gains = [mean(run["after"] - run["before"] for run in results[c.name][row]) for c in cases if not c.tuned]
        if gains:
            print(f"Mean gain of {row} over the {len(gains)} cases not tuned on: {mean(gains):+.1f}")
    if pair := results.get("blood pair", {}).get("our DRU"):
        plain, whole = json.loads((output / _PLAIN).read_bytes()), mean(run["seconds"] for run in pair)
        print(f"CPU seconds a step on the pair: {whole / CASES[0].steps:.2f} for our whole DRU run, and", end=" ")
        print(f"{plain['seconds'] / plain['steps']:.2f} for the plain baseline over {plain['steps']} steps")
    ours = [
        run for own in results.values() for row, runs in own.items() if row in VARIANTS or "our" in row for run in runs
    ]
    if ours:
        print(f"Over {len(ours)} runs with the label-free choice:")
        print(f"  the least gain is {min(run['after'] - run['before'] for run in ours):+.1f}")
        print(f"  the export is on average {mean(run['best'] - run['after'] for run in ours):.1f} below its run's best")
    seconds = sum(run["seconds"] for own in results.values() for runs in own.values() for run in runs)
    print(f"{seconds / 60:.0f} CPU minutes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blood", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES])
    parser.add_argument("--rows", nargs="+", choices=ROWS | VARIANTS, default=list(ROWS | VARIANTS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, on one thread each")
    parser.add_argument("--plain_steps", type=int, default=60, help="of the plain baseline, to time it on the pair")
    parser.add_argument("--more_seeds", type=int, default=0, help="to add to every case")
    options = parser.parse_args()
    cases = [c for c in CASES if (options.blood or c.family != "blood") and c.name in (options.cases or [c.name])]
    more = options.more_seeds
    cases = [
        replace(c, seeds=c.seeds + more, row_seeds={row: n + more for row, n in c.row_seeds.items()}) for c in cases
    ]
    print(describe("cpu"), flush=True)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = []
        for case in cases:
            data = prepare(case, options.output, options.blood)
            for (row, seed), folder in cells(case, options.rows, options.output).items():
                if not (folder / "result.json").exists():
                    futures.append(pool.submit(run_cell, row, data | {"steps": case.steps, "seed": seed}, folder))
            if case.shift == "pair" and "our DRU" in options.rows and not (options.output / _PLAIN).exists():
                futures.append(pool.submit(time_plain_dru, data, options.plain_steps, options.output / _PLAIN))
        for future in futures:
            future.result()
    show(cases, options.rows, options.output)


if __name__ == "__main__":
    main()
