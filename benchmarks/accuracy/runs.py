"""Runs a cell as a user would, and scores it afterwards."""

import contextlib
import io
import json
import logging
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import hf_daod
from benchmarks.accuracy.data import Data
from benchmarks.accuracy.labels import twenty_labels
from benchmarks.accuracy.plan import ROWS, Cell
from hf_daod.core.files import write_text
from hf_daod.core.run_folder import LAST, RunFolder

RESULT = "result.json"
_BATCH_SIZE = 4


@dataclass(frozen=True)
class Result:
    """Each detector has its AP50, also by class, its AP, and its precision and F1 at its own threshold."""

    source: dict[str, float]
    export: dict[str, float]
    last_teacher: dict[str, float]
    seconds: float  # of CPU, from opening the data to the report


def measure(model: Path, data: Data) -> dict[str, float]:
    scores = hf_daod.evaluate(data.val, model, split=data.val_split)
    by_class = {f"AP50 of {name}": own for name, own in scores.per_class_AP50.items()}
    return {name: getattr(scores, name) for name in ("AP50", "AP", "precision", "F1")} | by_class


def run_cell(cell: Cell, data: Data, output: Path, shares_surveys: bool = False) -> None:
    torch.set_num_threads(1)
    logging.getLogger("hf_daod").addHandler(logging.NullHandler())
    row, folder = ROWS[cell.row], RunFolder(cell.folder(output))
    options = {"source" if row.recipe == "source_only" else "target": data.target} | row.options
    if row.labels:
        labelled = twenty_labels(data, row.labels, cell.seed, folder.path.with_name(f"{folder.path.name}-images"))
        options["source" if row.recipe == "source_only" else "target_labels"] = labelled
    options |= {"source": data.source} if row.reads_source else {}
    options |= {"passes": folder.path.with_name("passes.sqlite")} if shares_surveys else {}
    length = {"steps": cell.case.steps * row.times_the_steps, "batch_size": _BATCH_SIZE, "seed": cell.seed}
    # A cell that was cut off starts again, so that its seconds are those of a whole run.
    shutil.rmtree(folder.path, ignore_errors=True)
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        hf_daod.adapt(row.recipe, model=data.model, output=folder.path, **options | length)
    seconds = time.process_time() - start
    source, export = measure(data.model, data), measure(folder.model, data)
    result = Result(
        source, export, measure(folder.stage(LAST), data) if folder.stage(LAST).exists() else export, seconds
    )
    shutil.rmtree(folder.checkpoints)
    write_text(folder.path / RESULT, json.dumps(asdict(result)))
    change = ", ".join(f"{name} {source[name]:.1f} to {export[name]:.1f}" for name in source)
    print(f"{cell.case.name}, {cell.row}, seed {cell.seed}: {change} in {seconds:.0f} s", flush=True)
