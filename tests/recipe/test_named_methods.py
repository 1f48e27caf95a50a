"""A recipe runs the method that it is named after, or says that it doesn't."""

import pytest

import hf_daod
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.credits import method_changes
from hf_daod.recipe.parsing import parse
from tests import reference
from tests.runs import adapt
from tests.training.results import json_lines, steps
from tests.training.shapes import write_labelled

DETECTION = ("focal", "l1", "giou")
DOMAIN = ("domain_backbone", "domain_encoder", "domain_decoder")
TERMS = {
    "mean_teacher": {f"target_{term}" for term in DETECTION},
    "dru": {"strong", "masked", "historical_strong", "historical_masked"},
    "mrt": {"mae", *(f"{side}_{term}" for side in ("source", "target") for term in DETECTION + DOMAIN)},
}


@pytest.mark.parametrize("recipe", TERMS)
def test_without_a_preset_a_published_method_has_each_of_its_papers_terms(recipe, shapes, tmp_path, caplog):
    data = {"target": shapes} | ({"source": shapes, "steps": 16} if recipe == "mrt" else {})
    summary, rows = adapt(recipe, tmp_path, **data), steps(tmp_path)
    first = next(row for row in rows if row["stage"] != "mae")
    losses = {name.removeprefix("loss/") for name, value in first.items() if name.startswith("loss/") and value > 0}
    assert losses == TERMS[recipe] | {"total"} and first["learning_rate"] == 2e-4
    assert summary["selection"]["mode"] == "auto" and summary["method"]["changes"] == []
    card = (tmp_path / "model/README.md").read_text()
    assert summary["method"]["citations"] == [load_recipe(recipe).citation] and "variant" not in card + caplog.text
    if recipe == "dru":
        assert "dru/uncertainty_after" in first
    if recipe == "mrt":
        assert rows[0]["stage"] == "mae" and any("retrained" in row for row in rows)
        assert summary["settings"]["thresholds"]["dynamic"]


def test_a_changed_method_is_told_in_the_terminal_the_card_and_the_report(shapes, tmp_path, caplog):
    options = {"dru": {"masked_view": False}, "teacher": {"tta": True, "alpha": 0.9}, "select": "last", "report": True}
    adapt("dru", tmp_path, target=shapes, steps=1, **options)
    for text in (caplog.text, (tmp_path / "model/README.md").read_text(), (tmp_path / "report.html").read_text()):
        assert "a variant of Dynamic" in text and "--teacher.tta true, --dru.masked_view false" in text
    adapt("dru", tmp_path, target=shapes, steps=2, **options | {"report": False})
    assert not (tmp_path / "report.html").exists(), "it describes the shorter run's weights"


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("adapt --source s --teacher.alpha 0.9 --schedule.learning_rate 0.1", []),
        ("adapt --teacher.second_opinion /models/vit", ["--teacher.second_opinion vit"]),
        ("mean_teacher --retraining.enabled true", ["--retraining.enabled true"]),
        ("dru --pseudo_labels /data/found.json", ["--pseudo_labels found.json"]),
        ("mrt --stages mae+teaching", []),
        ("mrt --stages teaching --discriminators.encoder 0", ["--discriminators.encoder 0.0", "--stages teaching"]),
    ],
)
def test_which_flags_change_a_method(command, changes):
    name, *flags = command.split()
    assert method_changes(parse(load_recipe(name), flags)) == changes


def test_python_runs_adapt_by_default_and_scores_the_labels_that_it_teaches(tmp_path, tmp_path_factory):
    """The first step reads each image once, unmirrored and unpadded, so its labels are those that were scored."""
    shapes = write_labelled(tmp_path_factory.mktemp("data") / "shapes", range(0, 36, 3))
    options = {"steps": 1, "batch_size": 12, "mirror": False, "log_with": "none", "report": False}
    teacher = {"second_opinion": "none", "calibrate": False}
    summary = hf_daod.adapt(
        model=reference.DETECTOR, target=shapes, val=shapes, output=tmp_path, teacher=teacher, **options
    )
    scored = next(row for row in json_lines(tmp_path / "metrics.jsonl") if "val/pseudo_label_recall" in row)
    objects = sum(hf_daod.inspect(shapes).boxes.values())
    labels = objects * scored["val/pseudo_label_recall"] / scored["val/pseudo_label_precision"]
    assert summary["recipe"] == "adapt" and labels == pytest.approx(12 * steps(tmp_path)[0]["pseudo_labels/per_image"])
