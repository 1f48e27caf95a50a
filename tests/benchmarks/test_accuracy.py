"""The accuracy benchmark's cells and tables, on the tiny reference detector."""

import json
from dataclasses import asdict

import pytest

import hf_daod
from benchmarks.accuracy.data import Data
from benchmarks.accuracy.plan import CASES, ROWS, SAFETY, Case, Cell, cells
from benchmarks.accuracy.runs import RESULT, Result, run_cell
from benchmarks.accuracy.tables import show
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.parsing import option_flags, parse
from tests import reference
from tests.runs import write_shapes


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_every_row_is_a_valid_recipe(row):
    assert parse(load_recipe(row.recipe), option_flags(row.options)).select == row.options.get("select", "auto")


def test_a_cell_runs_without_labels_and_is_scored_afterwards(tmp_path):
    data, cell = write_shapes(tmp_path / "images"), Cell(Case("shapes", SAFETY, 2, []), "no second opinion", 0)
    run_cell(cell, Data(reference.DETECTOR, data, data, data), tmp_path)
    result = Result(**json.loads((cell.folder(tmp_path) / RESULT).read_bytes()))
    assert result.export["AP50"] == hf_daod.evaluate(data, cell.folder(tmp_path)).AP50
    assert "val/" not in (cell.folder(tmp_path) / "metrics.jsonl").read_text()


def test_the_tables_keep_tuned_pairs_apart(tmp_path, capsys):
    wanted = list(cells([case for case in CASES if case.name in ("sky", "blood")], ["dru"], [0, 1]))
    for cell, after in zip(wanted, (52, 90, 56, 80), strict=True):
        cell.folder(tmp_path).mkdir(parents=True)
        source, export = ({"AP50": value, "AP": 20, "precision": 30, "F1": 40} for value in (50, after))
        (cell.folder(tmp_path) / RESULT).write_text(json.dumps(asdict(Result(source, export, export, 60))))
    show(wanted, tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert "|  | dru | 52.0, 56.0 | 20.0, 20.0 | 30.0, 30.0 | 40.0, 40.0 | +4.0 |  | 60 |" in lines
    assert [line for line in lines if line.startswith("Mean")] == ["Mean gain: dru +4.0.", "Mean gain: dru +35.0."]
