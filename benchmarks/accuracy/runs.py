"""Writes a case's data, and runs its cells."""

import contextlib
import io
import json
import logging
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import hf_daod
from benchmarks.accuracy.plan import PAIR, ROWS, Case, Cell
from benchmarks.accuracy.shifts import write_shifted
from benchmarks.baseline import PlainDru
from hf_daod.batches.loader import Loader
from hf_daod.batches.views import View
from hf_daod.core.files import atomic, write_text
from hf_daod.core.run_folder import RunFolder
from hf_daod.data.opening import open_dataset
from hf_daod.models.storage import load_model
from hf_daod.recipe.demo.scenes import write_scenes

RESULT, PLAIN_SECONDS = "result.json", "plain-dru-seconds.json"
_BATCH_SIZE = 4


@dataclass(frozen=True)
class Result:
    """Scores are AP50."""

    before: float
    after: float
    teachers: list[float]  # before the first step, and at each check of the label-free choice
    by_split: dict[str, tuple[float, float]]  # before and after, on the blood pair
    seconds: float  # of CPU, with every evaluation on labels and the report


def _scenes(folder: Path, foggy: bool, first: int = 0) -> Path:
    if not folder.exists():
        with atomic(folder) as draft:
            write_scenes(draft, foggy, first=first)
    return folder


def prepare(case: Case, output: Path, blood: Path) -> dict[str, Any]:
    """Write what the case lacks, and give its model and data. No target image is a copy of a source image."""
    if case.family == "blood":
        model, source = blood / "pbc_detector", blood / "pbc"
        given, train = {"none": source, "pair": blood / "bccd"}, "train" if case == PAIR else "test"
    else:
        demo, train = RunFolder(output / "scenes-source"), "train"
        model, source = demo.model, _scenes(output / "data" / "scenes-clear", foggy=False)
        given = {
            "none": _scenes(output / "data" / "scenes-none", foggy=False, first=1000),
            "fog": _scenes(output / "data" / "scenes-fog", foggy=True),
        }
        if not demo.summary.exists():
            hf_daod.adapt("source_only", output=demo.path)
    target = given.get(case.shift) or output / "data" / f"{case.family}-{case.shift}"
    if not target.exists():
        write_shifted(given["none"], case.shift, target)
    splits = {"target_options": {"split": train}, "val_options": {"split": "val+test" if case == PAIR else "val"}}
    return {"model": model, "source": source, "target": target, "val": target} | splits


def run_cell(cell: Cell, data: dict[str, Any], output: Path) -> None:
    torch.set_num_threads(1)
    logging.getLogger("hf_daod").addHandler(logging.NullHandler())
    row, folder = ROWS[cell.row], RunFolder(cell.folder(output))
    roles: dict[str, Any] = {} if row.recipe == "mrt" else {"source": None}
    if row.recipe == "source_only":
        roles = {"source": data["target"], "source_options": data["target_options"], "target": None}
    length = {"steps": cell.case.steps * row.times_the_steps, "batch_size": _BATCH_SIZE, "seed": cell.seed}
    quiet = {"log_with": "none", "workers": 0, "evaluate_every": None if row.selects else 0, "evaluate_student": False}
    # A cell that was cut off starts again, so that its seconds are those of a whole run.
    shutil.rmtree(folder.path, ignore_errors=True)
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        summary = hf_daod.adapt(row.recipe, **data | roles | length | quiet | row.options, output=folder.path)
    seconds = time.process_time() - start
    lines = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
    teachers = [line["val/teacher_AP50"] for line in lines if "val/teacher_AP50" in line]
    before, after = (summary["scores"][when]["AP50"] for when in ("before", "after"))
    by_split = {
        split: tuple(hf_daod.evaluate(data["val"], model, split=split).AP50 for model in (data["model"], folder.model))
        for split in (("val", "test") if cell.case == PAIR else ())
    }
    shutil.rmtree(folder.checkpoints)
    write_text(folder.path / RESULT, json.dumps(asdict(Result(before, after, teachers, by_split, seconds))))
    print(f"{cell.case.name}, {cell.row}, seed {cell.seed}: {before:.1f} to {after:.1f} in {seconds:.0f} s", flush=True)


def time_plain_dru(data: dict[str, Any], output: Path) -> None:
    """CPU seconds of the plain baseline's steps alone, on the pair."""
    torch.set_num_threads(1)
    stock, preprocessing = load_model(data["model"])
    images, views = open_dataset(data["target"], labels=False), {"target": View(strong=True, mask_block=16)}
    loop = PlainDru(stock, alpha=0.98)
    draws = Loader({"target": images}, views, preprocessing, _BATCH_SIZE, (0,), torch.device("cpu")).draws({})
    start = time.process_time()
    for _ in range(PAIR.steps):
        loop.step(next(draws).batches[0])
    write_text(output / PLAIN_SECONDS, json.dumps(time.process_time() - start))
