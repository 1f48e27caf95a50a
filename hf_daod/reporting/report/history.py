"""Which of a run's logged values are charted, and what the charts say."""

from collections.abc import Iterator, Mapping
from typing import Any

from hf_daod.method import MOST_LOGGED_CLASSES
from hf_daod.reporting.report.charts import Chart, line_chart
from hf_daod.reporting.report.curves import Curve

Curves = Mapping[str, Curve]

_DECISIONS = {"update": "teacher updated", "wait": "waited", "retrain": "student retrained"}
_AGREEMENTS = {"agreement": "adapted detector", "source_agreement": "source detector"}
_RATIOS = {"box_size": "Box size", "box_count": "Box count"}


def _renamed(curves: Curves, names: Mapping[str, str]) -> dict[str, Curve]:
    return {title: curves[name] for name, title in names.items() if name in curves}


def _validation(curves: Curves, summary: Mapping[str, Any]) -> Iterator[Chart]:
    *earlier, last = summary["stages"]
    began = sum(stage["steps"] for stage in earlier)
    scores = _renamed(curves, {"teacher_AP50": "teacher", "student_AP50": "student"})
    # The log has no score from before a stage's first step. Its teacher starts as the detector before it.
    if "teacher" in scores and earlier and earlier[-1]["scores"]:
        scores["teacher"] = scores["teacher"].starting_at(began, earlier[-1]["scores"]["AP50"])
    if summary["base_model"]["kind"] != "backbone" and (before := summary["scores"]["before"]):
        for name in scores.keys() - ({"teacher"} if earlier else set()):
            scores[name] = scores[name].starting_at(0, before["AP50"])
    if scores:
        marks = {last["name"]: began} if earlier else {}
        yield line_chart("AP50", "On the validation images.", scores, marks=marks, from_zero=False)
    if quality := _renamed(curves, {f"pseudo_label_{name}": name for name in ("precision", "recall", "F1")}):
        note = "Some validation images, labelled as the student's images are, against their true boxes."
        yield line_chart("Pseudo-label quality", note, quality)


def _selection(curves: Curves, summary: Mapping[str, Any]) -> Iterator[Chart]:
    marks = {"chosen": summary["selection"]["step"]}
    if agreements := _renamed(curves, _AGREEMENTS):
        note = "From 0 to 1. The reference boxes were made without labels, so this is not accuracy."
        yield line_chart("Agreement with reference boxes", note, agreements, marks=marks, from_zero=False)
    for name, curve in curves.items():
        if name not in _AGREEMENTS:
            title = _RATIOS.get(name, name)
            note = "As a ratio to the source detector's." if name in _RATIOS else "Measured without labels."
            yield line_chart(title, note, {title: curve}, marks=marks, from_zero=False)


def _teaching(groups: dict[str, Curves], classes: list[str], steps: int) -> Iterator[Chart]:
    if counts := groups.pop("pseudo_labels_by_class", None):
        note = "Boxes per image. A class that falls to zero is being forgotten."
        if len(classes) > MOST_LOGGED_CLASSES:
            note = f"Boxes per image, in the steps in which a class was among the {MOST_LOGGED_CLASSES} most frequent."
        yield line_chart("Pseudo-labels by class", note, counts, classes)
    if counts := groups.pop("pseudo_labels", None):
        counts = _renamed(counts, {"per_image": "taught", "historical_per_image": "historical student"})
        note = "Boxes per image. They should settle near the true number."
        yield line_chart("Pseudo-labels of all classes", note, counts)
    dru = groups.pop("dru", {})
    if decisions := {name: curve.accumulated() for name, curve in _renamed(dru, _DECISIONS).items()}:
        yield line_chart("DRU's decisions", "Steps so far that ended in each.", decisions)
    if doubts := _renamed(dru, {"uncertainty_before": "before the step", "uncertainty_after": "after the step"}):
        note = "The variance of its logits across decoder layers."
        yield line_chart("The student's uncertainty", note, doubts, from_zero=False)
    if thresholds := groups.pop("threshold", None):
        thresholds = {name: curve.held_until(steps) for name, curve in thresholds.items()}
        note = "The score that a pseudo-label must pass."
        yield line_chart("Thresholds by class", note, thresholds, classes, from_zero=False)


def _losses(curves: Curves, summary: Mapping[str, Any]) -> Iterator[Chart]:
    first = 0
    for stage in summary["stages"]:
        own = {name: curve.between(first, first + stage["steps"]) for name, curve in curves.items()}
        own = {name: curve for name, curve in own.items() if curve.values.any()}
        if "total" in own:
            yield line_chart(f"Loss in {stage['name']}", "The sum of all terms.", {"total": own.pop("total")})
        if own:
            yield line_chart(f"Loss terms in {stage['name']}", "Each with its weight.", own)
        first += stage["steps"]


def chart_history(curves: Mapping[str, Curves], summary: Mapping[str, Any]) -> dict[str, list[Chart]]:
    """By section. The groups that a user's own method logs get a chart each."""
    groups = {group: own for group, own in curves.items() if group}
    sections = {
        "Validation": list(_validation(groups.pop("val", {}), summary)),
        "Choice of weights": list(_selection(groups.pop("selection", {}), summary)),
        "Teaching": list(_teaching(groups, summary["classes"], summary["steps"])),
        "Losses": list(_losses(groups.pop("loss", {}), summary)),
        "Other values": [line_chart(group, "", own) for group, own in groups.items()],
    }
    return {title: charts for title, charts in sections.items() if charts}
