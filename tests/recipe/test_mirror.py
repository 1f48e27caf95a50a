"""Mirroring must not turn one class into another."""

import json
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from hf_daod.batches import loader
from hf_daod.core.records import Detections
from hf_daod.core.structures import Predictions
from hf_daod.data.opening import open_dataset
from hf_daod.inference import tta
from hf_daod.inference.tta import Augmentation, allowed_views
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.demo.scenes import CLASSES as DEMO_CLASSES
from hf_daod.recipe.parsing import PRESETS, parse
from hf_daod.runs.inputs.mirroring import handed_names, mirrors_by_answers, mirrors_by_names, turned_classes
from hf_daod.runs.migrations import migrated_record
from hf_daod.runs.record import RunRecord
from tests import miniatures, reference
from tests.runs import adapt


def test_names_that_a_mirror_changes():
    handed = ["left arrow", "turnRight", "hand_L", "hand_R", "keepleft", "keepright", "7", "b", "Б", "digit_3", "nine"]
    handed += ["speed-limit-30", "Pfeil links", "左转", "anticlockwise", "eastbound"]
    plain = [*DEMO_CLASSES, *miniatures.CLASSES, "WBC", "RBC", "Platelets", "LABEL_0", "class 1", "猫", "upright piano"]
    plain += ["traffic light", "cleft", "t-shirt", "yeast", "F-16"]
    assert handed_names([*plain, *handed]) == handed


def test_the_flag_decides_over_the_names(caplog):
    assert [mirrors_by_names(option, ["left"]) for option in ("auto", True, False)] == [False, True, False]
    assert [mirrors_by_names(option, ["car"]) for option in ("auto", True, False)] == [True, True, False]
    assert "may corrupt classes such as left" in caplog.text


@pytest.mark.parametrize(
    ("pairs", "turned"),
    [
        ([(0, 1)] * 4 + [(1, 0)] * 3 + [(0, 0)] + [(2, 2)] * 50, [(0, 1)]),
        ([(0, 1), (1, 0), (0, 0), (1, 1)] * 10, []),  # confused, whichever way they face
        ([(0, 1)] * 10 + [(1, 1)] * 50, []),  # a rare class that is only ever a mistake
        ([(0, 1)] * 3, []),
    ],
)
def test_only_a_systematic_swap_counts(pairs, turned):
    plain, mirrored = ([Detections.from_rows([0, 0, 1, 1, pair[side], 0.9]) for pair in pairs] for side in (0, 1))
    assert turned_classes(plain, mirrored, 3) == turned


@pytest.mark.parametrize("sees_sides", [True, False])
def test_a_detector_that_tells_sides_apart_is_found_out(tmp_path, sees_sides):
    def predict(images):
        side = images.pixels[:, 0, 0, 0] > images.pixels[:, 0, 0, -1]
        logits = 8.0 * torch.nn.functional.one_hot((side & sees_sides).long(), 2) - 4
        return Predictions(logits[None, :, None], torch.full((1, len(images), 1, 4), 0.5))

    for number in range(8):
        Image.linear_gradient("L").rotate(90 + 180 * number).save(tmp_path / f"{number}.png")
    detector = SimpleNamespace(predict=predict, classes=("ping", "pong"), threshold=0.3, device=torch.device("cpu"))
    images = open_dataset(tmp_path, labels=False)
    assert mirrors_by_answers(detector, Preprocessing(size_rule(16)), images, 0) is not sees_sides


def test_views_without_mirroring_keep_their_scales_once():
    views = (Augmentation(), Augmentation(1, True), Augmentation(1.2, True))
    assert allowed_views(views, True) == views
    assert allowed_views(views, False) == (Augmentation(), Augmentation(1.2))


def test_presets_and_earlier_runs_mirror():
    dru = load_recipe("dru")
    assert [parse(dru, ["--config", preset]).mirror for preset in PRESETS] == [True] * len(PRESETS)
    stored = {"recipe": "dru", "requested": {}, "resolved": {}, "steps": {}, "horizon": {}, "processes": 1}
    record = RunRecord(**migrated_record(stored | {"classes": ["left"], "results": {}, "format_version": 1}))
    assert record.mirror is record.requested["mirror"] is record.with_kept_defaults(dru()).mirror is True


def test_a_run_on_arrows_mirrors_nothing_and_tells_what_is_wrong_with_its_data(tmp_path, monkeypatch, caplog):
    data = miniatures.write_coco(tmp_path / "data", {"train": 6}, ("left arrow", "right arrow"))
    target, run, mirrored = miniatures.write_images(tmp_path / "target"), tmp_path / "run", []
    miniatures.save_text(target / "private.heic", "photo")
    make_sample, detect = loader.make_sample, tta.detect_augmented

    def watch(function, position, attribute):
        return lambda *given, **named: (
            mirrored.append(getattr((*given, *named.values())[position], attribute)) or function(*given, **named)
        )

    monkeypatch.setattr(loader, "make_sample", watch(make_sample, 1, "mirror"))
    monkeypatch.setattr("hf_daod.inference.passes.detect_augmented", watch(detect, 2, "mirrored"))
    options = {"source": data, "target": target, "val": data, "stages": "source_only+teaching", "steps": 2}
    options |= {"model": reference.DETECTOR, "image_size": 8, "tile": 0, "evaluate_every": 0}
    options["teacher"] = {"calibrate": True, "tta": True}
    summary = adapt("mrt", run, **options)
    assert len(mirrored) > 10 and not any(mirrored)
    assert json.loads((run / "run.json").read_text())["mirror"] is summary["settings"]["mirror"] is False
    assert adapt("mrt", run, config=run / "config.yaml", steps=2) == summary and "no effect" not in caplog.text

    card = (run / "model/README.md").read_text()
    assert list(summary["data"]["target"]["problems"].values()) == [1]
    assert list(summary["data"]["target"]["problem_files"].values()) == [["private.heic"]]
    assert "| Problems in --target |" in card and "private.heic" not in card and "private.heic" in caplog.text
    assert "Images of --val that --source has too: 6 (" in caplog.text and "too small to be found" in caplog.text
    assert "has 6 of the validation images too" in card and "decided nothing" not in card
