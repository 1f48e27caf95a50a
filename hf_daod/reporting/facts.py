"""What the model card and the report both say about a run, from its summary alone. All of it is plain text."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hf_daod.evaluation.comparison import in_words

_BASES = {"backbone": "a new detector on the backbone {}", "folder": "a local model, in the folder “{}”", "hub": "{}"}
_ROLES = {
    "source": "Source data",
    "target": "Target data, labels unused",
    "target_labels": "Labelled target images",
    "val": "Validation data",
}


def is_adapted(summary: Mapping[str, Any]) -> bool:
    return "target" in summary["data"] and not summary["selection"]["is_source"]


def learnt_the_target(summary: Mapping[str, Any]) -> bool:
    """False also for an export from before the first step on the target, which at most AdaBN has changed."""
    supervised = sum(stage["steps"] for stage in summary["stages"] if stage["name"] == "source_only")
    return is_adapted(summary) and summary["selection"]["step"] > supervised


def leak(summary: Mapping[str, Any]) -> str:
    """A sentence for each kind of labelled training data that has some of the validation images."""
    counts = {"source data": summary["val_images_in_source"]["count"]}
    counts["labelled part of the target"] = summary["val_images_in_target_labels"]
    sentence = "The {} has {:,} of the validation images too, so these scores are too high."
    return " ".join(sentence.format(data, count) for data, count in counts.items() if count)


def gain_note(summary: Mapping[str, Any]) -> str:
    return in_words(summary["gain"]) if summary["gain"] else ""


def next_step(summary: Mapping[str, Any]) -> str:
    """A sentence if a run without target labels has found nothing better."""
    if "target" not in summary["data"] or "target_labels" in summary["data"] or learnt_the_target(summary):
        return ""
    return (
        "Twenty labelled images can help: `hf-daod suggest` picks them, and `adapt --target_labels` learns from them."
    )


def _use_of_labels(labels: Mapping[str, Any], is_tiled: bool) -> str:
    uses = "the thresholds" + ", a head of the second opinion, the voters' weights and the judge" * labels["has_head"]
    seen = f"{labels['images']:,} of {'their tiles' if is_tiled else 'them'}"
    return f"the student learnt from all; {labels['boxes']:,} boxes on {seen} informed {uses}"


def old_domain_note(summary: Mapping[str, Any]) -> str:
    """A sentence if nothing has kept the export from losing the domain that it came from."""
    if not is_adapted(summary) or (summary["keeps_source"] and summary["selection"]["mode"] == "auto"):
        return ""
    remedy = " adapt keeps it if it is given --source." * ("source" not in summary["data"])
    return f"The old domain was not checked, and the export may have lost it.{remedy}"


def further_scores(summary: Mapping[str, Any]) -> dict[str, str]:
    """On each --val but the first."""
    rows = {}
    for role, own in summary["further_scores"].items():
        scores = ", ".join(f"{own[moment]['AP50']:.1f} {moment}" for moment in ("before", "after") if own[moment])
        leaks = f". The source has {own['images_in_source']:,} of its images too" * bool(own["images_in_source"])
        rows[f"AP50 on {summary['data'][role]['name']} ({role})"] = scores + leaks
    return rows


def headline(summary: Mapping[str, Any]) -> str:
    data, method, family = summary["data"], summary["method"]["title"], summary["detector"]["title"]
    if "target" not in data:
        return f"{family} trained on {data['source']['name']} by {method}"
    if is_adapted(summary):
        means = method if learnt_the_target(summary) else "AdaBN alone"
        return f"{family} adapted to {data['target']['name']} by {means}"
    return f"{family} left unadapted after {method} on {data['target']['name']}"


def overview(summary: Mapping[str, Any]) -> dict[str, str]:
    base, setup = summary["base_model"], summary["setup"]
    rows = {"Recipe": summary["recipe"], "Started from": _BASES[base["kind"]].format(base["name"])}
    for role, data in summary["data"].items():
        size = "streamed" if data["images"] is None else f"{data['images']:,} images"
        kind, space, number = role.partition(" ")
        rows[_ROLES[kind] + space + number] = f"{data['name']} ({data['format']}, {size})"
    rows |= further_scores(summary)
    if "source" in summary["data"] and all(stage["trained_on"] == ["target"] for stage in summary["stages"]):
        rows[_ROLES["source"]] += ", which only the second opinion learnt from"
    for role, data in summary["data"].items():
        if problems := data["problems"]:  # the files' names may be private
            rows[f"Problems in --{role}"] = "; ".join(f"{problem}: {count:,}" for problem, count in problems.items())
    if changed := summary["changed_inputs"]:
        rows["Changed after training began"] = ", ".join(f"--{role}" for role in changed)
    rows["Classes"] = ", ".join(summary["classes"])
    rows["Steps"] = ", ".join(f"{stage['steps']:,} of {stage['name']}" for stage in summary["stages"])
    if not learnt_the_target(summary) and "target" in summary["data"]:
        rows["Steps"] += "; these weights took none of those on the target"
    if changes := summary["method"]["changes"]:
        rows["Changes to the method"] = ", ".join(changes)
    chosen = summary["stages"][-1]["chosen"]
    if labels := chosen.get("target_labels"):
        rows["Use of the target labels"] = _use_of_labels(labels, bool(summary["tile"]))
    if chosen.get("norms", "source") != "source" and is_adapted(summary):
        rows["AdaBN"] = f"statistics of the {chosen['norms']} measured on the target"
    if chosen.get("second_opinion", "none") != "none":
        name = summary["settings"].get("teacher", {}).get("second_opinion", "")
        used = chosen["second_opinion"] == "used"
        rows["Second opinion in training"] = name if used else f"none: {name} was unavailable"
    if labeller := summary["settings"].get("labeller"):
        rows["Target images model-labelled by"] = labeller
    if summary["tile"]:
        rows["Tiles"] = f"larger images are seen as overlapping tiles of {summary['tile']} pixels, also for its scores"
    rows["Detection threshold"] = f"{summary['threshold']:g}"
    if summary["nms"]:
        rows["Duplicates"] = f"removed by non-maximum suppression at an IoU of {summary['nms']:g}, also for its scores"
    for title, key in (("Steps skipped as not finite", "skipped_steps"), ("Unreadable images", "unreadable_images")):
        if summary[key]:
            rows[title] = f"{summary[key]:,}"
    attention = f", {setup['attention']} attention" if setup["attention"] else ""
    rows["Ran on"] = f"{setup['processes']} × {setup['device']}, {setup['precision']}{attention}"
    rows["Versions"] = ", ".join(f"{package} {version}" for package, version in summary["versions"].items())
    return rows


def by_flag(options: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's options with their groups spelled out, as in `teacher.alpha`."""
    flags: dict[str, Any] = {}
    for name, value in options.items():
        is_group = isinstance(value, dict) and name != "class_map"
        flags |= {f"{name}.{key}": each for key, each in value.items()} if is_group else {name: value}
    return flags


def settings(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each option that is set, by its flag."""
    for flag, value in by_flag(options).items():
        if value not in (None, {}):
            yield flag, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def score_columns(summary: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The scores before, after each stage between, and after. Empty without validation labels."""
    scores, earlier = summary["scores"], summary["stages"][:-1]
    between = earlier[1:] if summary["base_model"]["kind"] == "backbone" else earlier  # the first is then "before"
    columns = {"before": scores["before"], **{f"after {s['name']}": s["scores"] for s in between}}
    return {title: column for title, column in (columns | {"after": scores["after"]}).items() if column}
