"""Every part of the target counts, and so does the old domain."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import hf_daod
from hf_daod.core.records import Detections
from hf_daod.data.classes import match_classes
from hf_daod.data.opening import open_dataset
from hf_daod.inference.passes import weights_key
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.models.storage import save_model
from hf_daod.pseudo_labels.labelling import Reading
from hf_daod.pseudo_labels.sources import PseudoLabels
from hf_daod.selection.judge import Judge
from hf_daod.selection.survey import SurveyOptions
from hf_daod.selection.survey_file import read_facts
from hf_daod.selection.surveyor import Surveyor
from hf_daod.selection.views import bears_mosaics, suited_scales, try_scales
from hf_daod.shared_work import Job
from tests import reference
from tests.runs import adapt
from tests.training.shapes import write_labelled

SMALL = Preprocessing(size_rule(96))


def write_shapes(folder, first, clear, dark):
    labels = write_labelled(folder, range(first, first + 3 * (clear + dark), 3))
    for path in sorted(folder.glob("*.png"))[:dark]:
        Image.open(path).point(lambda value: value // 6).save(path)
    return labels


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    sets = {"mixed": (0, 20, 40), "clear": (300, 24, 0), "dark": (600, 0, 24)}
    return {name: write_shapes(root / name, *counts) for name, counts in sets.items()}


def survey_of(target, source=None):
    detector, datasets = reference.detector(), {"target": open_dataset(target, labels=False)}
    datasets |= {"source": match_classes(open_dataset(source), detector.classes)} if source else {}
    return Surveyor(
        SurveyOptions(calibrate=True), detector, SMALL, datasets, Reading(0, 512), keeps_source=bool(source)
    ).take()


def test_each_look_gets_the_norms_that_suit_it_and_the_majoritys_are_refused_for_all(data):
    survey = survey_of(data["mixed"])
    assert [own["norms"] == "source" for own in survey.chosen["norms_by_look"][:2]] == [False, True]
    judge = Judge(survey, reference.detector())
    verdict = judge.examine(survey.ensemble.by_look[0])
    assert verdict.agreement > judge.source.agreement + 0.02, "pooled, the loss on clear images would not show"
    assert verdict.worse_on.startswith("kind 2 of the target's images")
    assert not judge.examine(reference.detector()).worse_on


def test_a_detector_that_has_lost_the_source_is_refused(data):
    survey = survey_of(data["dark"], data["clear"])
    assert Judge(survey, reference.detector()).examine(survey.ensemble.by_look[0]).worse_on == "the source images"


def test_a_detector_that_confuses_one_class_is_refused(data):
    detector = reference.detector()
    with torch.no_grad():
        head = detector.stock.class_embed[0]
        head.weight[2], head.bias[2] = head.weight[1], head.bias[1] - 0.1
    survey = replace(survey_of(data["clear"]), parts={})
    assert Judge(survey, reference.detector()).examine(detector).worse_on == "the class triangle"


def test_a_run_on_a_mixed_target_loses_no_part_and_scores_each_val(data, tmp_path, capsys):
    options = {"target": data["mixed"], "val": [data["dark"], data["clear"]], "evaluate_every": 0, "report": True}
    summary = adapt("adapt", tmp_path, steps=30, batch_size=8, **options)
    dark, clear = summary["scores"], summary["further_scores"]["val 2"]
    assert clear["after"]["AP50"] > clear["before"]["AP50"] - 3 and dark["after"]["AP50"] >= dark["before"]["AP50"]
    assert clear["after"]["AP50"] == pytest.approx(hf_daod.evaluate(data["clear"], tmp_path).AP50)
    told = f"{clear['before']['AP50']:.1f} before, {clear['after']['AP50']:.1f} after"
    texts = [(tmp_path / name).read_text() for name in ("model/README.md", "report.html")]
    assert all(told in text for text in (*texts, capsys.readouterr().out))


@pytest.mark.parametrize("has_source", [False, True])
def test_a_run_says_when_the_old_domain_was_not_checked(data, tmp_path, capsys, has_source):
    source = {"source": data["dark"]} if has_source else {}  # which the start has nothing to lose on
    summary = adapt("adapt", tmp_path, target=data["dark"], steps=20, batch_size=8, **source)
    assert not summary["selection"]["is_source"]
    for text in (capsys.readouterr().out, (tmp_path / "model/README.md").read_text()):
        assert ("The old domain was not checked" in text) is not has_source


def test_a_trial_that_is_lengthened_looks_at_the_target_again(data, tmp_path, caplog):
    options, sizes = {"target": data["mixed"], "batch_size": 16, "schedule": {"learning_rate": 1e-9}}, []
    for steps in (1, 3, 12, 13):
        summary = adapt("adapt", tmp_path, steps=steps, **options)
        sizes.append(
            sum(name.startswith("pixels/") for name in load_file(tmp_path / "stages/adapt-survey.safetensors"))
        )
    assert sizes[0] == sizes[1] == 4 and sizes[2] == sizes[3] >= 24 and caplog.text.count("Looking at the target") == 2
    assert len(summary["stages"][0]["chosen"]["norms_by_look"]) > 1
    survey, saved = (
        load_file(path) for path in (tmp_path / "stages/adapt-survey.safetensors", max(tmp_path.glob("checkpoints/*")))
    )
    norms = [name.removeprefix("statistics/") for name in survey if name.startswith("statistics/")]
    assert norms and all(torch.equal(survey[f"statistics/{name}"], saved[f"method/teacher.{name}"]) for name in norms)
    assert json.loads((tmp_path / "run.json").read_text())["horizon"] == {"adapt": 1}


@pytest.mark.parametrize(
    ("curve", "side", "tried", "mosaics"),
    [
        (lambda scale: scale / 2, 256, [1.75, 1.4, 1.15, 1, 0.87], True),
        (lambda scale: scale / 2, 800, [1.15, 1, 0.87], True),
        (lambda scale: 0.8 - abs(scale - 1.1), 256, [1.15, 1, 0.87, 1.4], True),
        (lambda scale: 0.2 if scale > 1 else 0.8 * scale, 96, [1, 0.87, 1.15], False),
    ],
)
def test_scales_are_tried_while_they_help_and_fit(curve, side, tried, mosaics):
    assert list(found := try_scales(curve, side)) == tried and bears_mosaics(found) is mosaics


@pytest.mark.parametrize(
    ("consistencies", "scales"),
    [
        ({1.15: 0.41, 1.4: 0.39, 0.87: 0.36, 1: 0.34}, [1, 0.87, 1.15]),
        ({1.75: 0.62, 1.4: 0.55, 1.15: 0.53, 1: 0.46, 0.87: 0.44}, [1.75, 1.4]),
        ({1: 0.78, 0.87: 0.77, 1.15: 0.26}, [1, 0.87]),
        ({1: 0, 0.87: 0}, [1, 0.87]),
    ],
)
def test_another_scale_needs_a_clear_lead(consistencies, scales):
    assert suited_scales(consistencies) == scales


def test_the_teacher_cannot_pass_a_box_by_itself_but_can_lift_a_doubtful_one():
    class Voters:
        labeller_knows, trust, is_enlarged, threshold, teacher_limit = (), (), False, 0.3, 2

        def __call__(self, batch):
            return [Detections.from_rows([(0, 0, 0.2, 0.2, 0, 0.15)])]

    sure = Detections.from_rows([(0, 0, 0.2, 0.2, 0, 1), (0.5, 0.5, 1, 1, 0, 1)])
    (taught,) = PseudoLabels(lambda _: [sure], np.array([0.2], np.float32)).with_ensemble(Voters())(None)
    np.testing.assert_allclose(taught.boxes, sure.boxes[:1], atol=1e-6)
    Voters.is_enlarged = True
    labels = PseudoLabels(lambda _: pytest.fail("the teacher ran"), np.array([0.1], np.float32))
    assert labels.with_ensemble(Voters())(None)[0].scores == pytest.approx([0.15])


def test_an_export_with_duplicates_records_a_suppression_that_predict_and_the_cards_snippet_apply(
    data, tmp_path, capsys
):
    detector, image = reference.detector(), data["clear"].parent / "300.png"
    with torch.no_grad():
        queries = detector.stock.model.query_position_embeddings.weight
        queries[10:] = queries[:10] + 0.01
    save_model(detector.stock, SMALL, tmp_path / "twins")
    options = {"model": tmp_path / "twins", "target": data["clear"], "steps": 1, "select": "last"}
    assert adapt("dru", tmp_path / "published", **options)["nms"] is None
    summary, model = (
        adapt("adapt", tmp_path / "run", schedule={"learning_rate": 1e-9}, **options),
        tmp_path / "run/model",
    )
    (twice,), (once,) = (
        hf_daod.predict(each, image, threshold=summary["threshold"]) for each in (options["model"], model)
    )
    assert summary["nms"] == 0.7 and 0 < 2 * len(once.names) <= len(twice.names)
    snippet = re.search(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)[1]
    capsys.readouterr()
    exec(snippet.replace('"ORG/NAME"', repr(str(model))).replace('"image.jpg"', repr(str(image))), {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(once.names)


def test_a_source_without_labels_is_a_part_of_the_target_and_is_checked(data, tmp_path, capsys):
    (source := tmp_path / "old").mkdir()
    for path in data["clear"].parent.glob("*.png"):
        shutil.copy(path, source)
    options = {"target": data["dark"], "source": source, "steps": 4, "batch_size": 8}
    summary = adapt("adapt", tmp_path / "run", **options)
    assert summary["data"]["target"]["images"] == 48 and summary["stages"][0]["trained_on"] == ["target"]
    assert "the images of old" in read_facts(tmp_path / "run/stages/adapt-survey.safetensors")["parts"]
    assert summary["keeps_source"] and "was not checked" not in capsys.readouterr().out
    assert hf_daod.adapt(config=tmp_path / "run/config.yaml", steps=5)["steps"] == 5


def test_runs_that_share_their_passes_repeat_none(data, tmp_path, monkeypatch):
    options = {"target": data["mixed"], "passes": tmp_path / "passes", "select": "last", "steps": 1, "batch_size": 4}
    adapt("adapt", tmp_path / "first", **options)
    on, jobs = Job.on, []
    monkeypatch.setattr(Job, "on", lambda job, items: jobs.append(job.title) or on(job, items))
    adapt("adapt", tmp_path / "second", schedule={"rate_factor": 1}, **options)
    assert set(jobs) == {"Judging", "Labelling the rest of the target"}


def test_a_saved_pass_is_not_taken_for_the_same_classes_in_another_order():
    detector = reference.detector()
    before = weights_key(detector)
    detector.replace_classes(detector.classes[::-1], [2, 1, 0])
    assert weights_key(detector) != before == weights_key(reference.detector())
