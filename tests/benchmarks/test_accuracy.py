"""The accuracy benchmark's cells and tables, on the tiny reference detector."""

import json
from dataclasses import asdict, replace

import pytest

from benchmarks.accuracy.plan import CASES, ROWS, Case, Cell, cells
from benchmarks.accuracy.runs import RESULT, Result, run_cell
from benchmarks.accuracy.shifts import write_shifted
from benchmarks.accuracy.tables import show
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.parsing import option_flags, parse
from tests import reference


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_every_row_is_a_valid_recipe_and_says_whether_it_selects(row):
    options = dict(row.options)
    preset = ["--config", options.pop("config")] if "config" in options else []
    recipe = parse(load_recipe(row.recipe), preset + option_flags(options))
    assert row.selects == (recipe.select == "auto" and "target" in recipe.plan()[-1].streams)


def test_a_cell_scores_its_teachers_on_a_shifted_copy(shapes, tmp_path):
    write_shifted(shapes, "darkness", tmp_path / "dark")
    cell = Cell(Case("scenes", "darkness", False, 2, {}), "our DRU", 0)
    run_cell(cell, {"model": reference.DETECTOR, "target": tmp_path / "dark", "val": tmp_path / "dark"}, tmp_path)
    result = Result(**json.loads((cell.folder(tmp_path) / RESULT).read_bytes()))
    assert len(result.teachers) == 3 and result.after in (result.before, *result.teachers)
    assert "student_AP50" not in (cell.folder(tmp_path) / "metrics.jsonl").read_text()


def test_the_tables_keep_tuned_cases_out_of_the_mean_gain(tmp_path, capsys):
    fog, night = (next(case for case in CASES if case.shift == shift) for shift in ("fog", "night"))
    wanted = [*cells(replace(fog, seeds={"our DRU": 1}), ["our DRU"]), *cells(night, ["our DRU"])]
    for cell, after in zip(wanted, (90, 52, 56), strict=True):
        cell.folder(tmp_path).mkdir(parents=True)
        result = Result(50, after, [after, after + 3, 45], {}, 60)
        (cell.folder(tmp_path) / RESULT).write_text(json.dumps(asdict(result)))
    show(wanted, tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert {"| scenes night | 50.0 | 52.0, 56.0 |", "| mean gain over 1 cases | +4.0 |"} <= set(lines)
    assert "| all | 3 | +2.0 | -5.0 | 3.0 | 3.0 |" in lines
