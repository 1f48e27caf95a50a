"""Reading and comparing what runs leave behind."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.reference import DETECTOR

_DECISIONS = ("stage", "step", "dru/update", "dru/retrain", "dru/wait", "retrained", "pseudo_labels")


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def steps(run):
    return [row for row in json_lines(run / "metrics.jsonl") if "loss/total" in row]


def has_trained(run, count):
    return (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("loss/total") >= count


def summary(run):
    return json.loads((run / "summary.json").read_text())


def checkpoints(run):
    return sorted((run / "checkpoints").glob("*.safetensors"))


def saved_state(run):
    with safe_open(checkpoints(run)[-1], "pt") as file:
        return json.loads(file.metadata()["state"])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_tensors(path, other):
    ours, theirs = load_file(path), load_file(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def assert_identical(run, unbroken):
    assert json_lines(run / "metrics.jsonl") == json_lines(unbroken / "metrics.jsonl")
    assert checkpoints(run)[-1].name == checkpoints(unbroken)[-1].name
    assert_same_tensors(checkpoints(run)[-1], checkpoints(unbroken)[-1])
    assert saved_state(run) == saved_state(unbroken)
    assert_same_tensors(run / "model/model.safetensors", unbroken / "model/model.safetensors")
    assert summary(run)["scores"] == summary(unbroken)["scores"]
    assert not list(run.rglob("*.partial"))


def _distance(ours, theirs):
    return sum((ours[name].double() - theirs[name]).square().sum().item() for name in ours) ** 0.5


def _part(tensors, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assert_equivalent(run, other, start):
    """The same decisions, and weights within 1% of the distance that they moved from `start`, the detector's state."""
    decisions = [
        [{name: value for name, value in row.items() if name.startswith(_DECISIONS)} for row in steps(each)]
        for each in (run, other)
    ]
    assert decisions[0] == decisions[1]
    saved = [load_file(checkpoints(each)[-1]) for each in (run, other)]
    compared = {role: [*(_part(each, f"method/{role}.") for each in saved), start] for role in ("student", "teacher")}
    compared["export"] = [load_file(each / "model.safetensors") for each in (run / "model", other / "model", DETECTOR)]
    for role, (ours, theirs, first) in compared.items():
        apart, moved = _distance(ours, theirs), _distance(theirs, first)
        print(f"{role}: {apart:.2e} apart, {moved:.2e} moved")
        assert moved > 0 and apart <= 0.01 * moved
