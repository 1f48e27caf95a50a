"""The heads on frozen tokens, and what a run does with and without their backbone."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hf_daod
from hf_daod.core.records import Detections
from hf_daod.inference.tta import overlaps
from hf_daod.models.foundation import FoundationModel
from hf_daod.pseudo_labels import constants
from hf_daod.pseudo_labels.second_opinion import with_heads
from hf_daod.pseudo_labels.token_head import TokenHead, classes_shown
from tests import reference
from tests.runs import adapt, write_backbone, write_shapes
from tests.training.shapes import write_labelled


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def brief_heads(monkeypatch):
    monkeypatch.setattr(constants, "HEAD_STEPS", 30)


def test_a_head_finds_what_its_labels_missed_and_has_no_vote_on_a_class_that_it_cannot_see():
    """Tokens show objects of class 7 alone. A third of those lack their label, and class 900's are at random."""
    torch.manual_seed(0)
    rng, tokens, labels, truths = np.random.default_rng(0), [], [], []
    for index in range(150):
        (x, y), (other_x, other_y) = rng.integers(0, 5, (2, 2))
        tokens.append(torch.zeros(6, 8, 16))
        tokens[-1][y : y + 2, x : x + 3] = 1
        rows = [(x / 8, y / 6, (x + 3) / 8, (y + 2) / 6, 7, 0.9 if index % 3 else 0)]
        truths.append(Detections.from_rows(rows))
        labels.append(
            Detections.from_rows([*rows, (other_x / 8, other_y / 6, (other_x + 1) / 8, (other_y + 1) / 6, 900, 0.9)])
        )
    head = TokenHead(16, 1200, classes_shown(labels, thresholds := np.full(1200, 0.3))).fit(tokens, labels, thresholds)
    assert head.labels.tolist() == [7, 900] and head.votes.nonzero().tolist() == [[7]]
    for own, truth in zip(tokens[::3], truths[::3], strict=True):
        found = with_heads(Detections.from_rows([]), [head], own[None]).above(0.15)  # with half of the votes
        assert found.labels.tolist() == [7] and overlaps(found, truth).item() > 0.7


@pytest.mark.usefixtures("brief_heads")
def test_tokens_are_computed_once_and_the_export_is_a_stock_model_without_them(backbone, tmp_path, monkeypatch):
    tokens, calls = FoundationModel.tokens, []
    monkeypatch.setattr(FoundationModel, "tokens", lambda *given: calls.append(1) or tokens(*given))
    monkeypatch.setattr(constants, "SOURCE_HEAD_TRANSFER", 0)
    target, source = (write_labelled(tmp_path / str(first), range(first, first + 5)) for first in (0, 5))
    options = {"teacher": {"second_opinion": backbone}, "steps": 6, "select": "last", "source_loss": False}
    summary = adapt("adapt", tmp_path / "run", source=source, target=target, **options)
    assert len(calls) == 10 and summary["stages"][0]["chosen"]["second_opinion"] == "used"
    exported, given = (load_file(tmp_path / "run" / name / "model.safetensors") for name in ("model", "stages/start"))
    card, config = ((tmp_path / "run/model" / name).read_text() for name in ("README.md", "config.json"))
    assert exported.keys() == given.keys() and str(backbone.parent) not in card
    assert f"threshold={json.loads(config)['detection_threshold']})" in card and "Oquab" in card
    assert "only the second opinion learnt from" in card


@pytest.mark.usefixtures("brief_heads")
def test_the_detector_learns_the_source_itself_where_a_head_on_it_is_blind(backbone, tmp_path):
    target, source = write_labelled(tmp_path / "target", range(5)), write_shapes(tmp_path / "source")
    options = {"teacher": {"second_opinion": backbone}, "steps": 2, "select": "last", "source_loss": False}
    summary = adapt("adapt", tmp_path / "run", source=source, target=target, **options)
    assert summary["stages"][0]["trained_on"] == ["source", "target"]


@pytest.mark.usefixtures("brief_heads")
def test_images_beyond_the_cache_are_labelled_too_and_need_the_backbone(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "MOST_TOKEN_BYTES", 3 * 6 * 32 * 16 * 22)
    own, target = shutil.copytree(backbone, tmp_path / "backbone"), write_labelled(tmp_path / "images", range(12))
    options = {"target": target, "teacher": {"second_opinion": own}, "select": "last"}
    adapt("adapt", tmp_path / "run", steps=2, **options)
    assert sum(name.startswith("known/") for name in load_file(tmp_path / "run/stages/adapt-survey.safetensors")) == 3
    (own / "model.safetensors").unlink()
    with pytest.raises(hf_daod.UserError, match="began with a second opinion"):
        adapt("adapt", tmp_path / "run", steps=6, **options)


def test_a_run_goes_on_without_weights_that_cannot_be_had_and_says_so_once(tmp_path, caplog):
    options = {"target": write_labelled(tmp_path / "images", range(4)), "teacher": {"second_opinion": tmp_path / "a/b"}}
    for steps in (1, 2):
        summary = adapt("adapt", tmp_path / "run", steps=steps, **options)
    assert caplog.text.count("without a second opinion") == 1
    assert summary["stages"][0]["chosen"]["second_opinion"] == "unavailable"
    card = (tmp_path / "run/model/README.md").read_text()
    assert "was unavailable" in card and "Oquab" not in card and str(tmp_path) not in card


def test_a_model_of_another_kind_is_refused(tmp_path):
    target = write_labelled(tmp_path / "images", range(2))
    with pytest.raises(hf_daod.UserError, match=r"plain vision transformer.*deformable_detr"):
        adapt("adapt", tmp_path / "run", target=target, teacher={"second_opinion": reference.DETECTOR})
