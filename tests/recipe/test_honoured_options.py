"""No option is silently ignored."""

import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import DeformableDetrImageProcessor

from hf_daod import UserError
from hf_daod.batches.collation import normalise, to_unit
from hf_daod.batches.views import resize
from hf_daod.method import Step
from hf_daod.models.detector import Execution
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.parts import backbone
from hf_daod.models.storage import load_model, load_preprocessing, save_model
from hf_daod.recipe.catalog import load_recipe
from hf_daod.recipe.idle_options import idle_options
from hf_daod.recipe.parsing import option_flags, parse, parse_presets
from hf_daod.reporting import facts
from hf_daod.runs import accelerator
from hf_daod.runs.accelerator import ExecutionOptions, check_launch_options, uses_bf16
from hf_daod.runs.inputs.detector import DetectorOptions, first_detector
from tests import reference
from tests.miniatures import save_text

CPU = torch.device("cpu")


def parsed(command):
    name, *flags = shlex.split(command)
    return parse(load_recipe(name), flags)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dru --model A --model=B", "--model is given more than once"),
        ("dru --val A --val=./A", "--val names A twice"),
        ("dru --val A --val=B --val_share 0.2", "--val_share must be given with only one --val"),
        ("dru --target A --target=./A", "--target names A twice"),
        ("dru --target A --target=", "--target must be a path"),
        ("dru --target A --val_share 0.2", "--val_share needs labelled images"),
        ("source_only --source A --val_share 20", "--val_share must be between 0 and 1"),
        ("source_only --classes [a] --classes [b]", "--classes is given more than once"),
        ("mrt --source_schedule.epochs 0", "--source_schedule.epochs must be"),
        ("mrt --mae_schedule.dropout 2", "--mae_schedule.dropout must be"),
        ("dru --schedule.drop_at 2", "--schedule.drop_at must be"),
        ("dru --output=", "--output must be a path"),
    ],
)
def test_a_mistake_names_its_own_flag(command, message):
    with pytest.raises(UserError, match=f"^{message}"):
        parsed(command)


def test_empty_options_keep_their_defaults_unless_null_is_a_value(tmp_path):
    dru = load_recipe("dru")
    blank = save_text(tmp_path / "a.yaml", "batch_size:\nteacher:\nselect:\nschedule:\n  epochs:\ndru.window:\n")
    assert parse(dru, [f"--config={blank}"]) == parse(dru, option_flags({"class_map": None})) == dru()
    assert parsed("adapt --config '{teacher: {nms: , tta: }}'").teacher == parsed("adapt --teacher.nms null").teacher
    with pytest.raises(UserError, match="sets target twice"):
        parse(dru, ["--config", str(save_text(tmp_path / "b.yaml", "target: A\ntarget: B"))])


def test_paths_are_not_yaml():
    recipe = parsed("dru --output 'out: v2' --target 'Site A: night' --val 007")
    assert (recipe.output, recipe.target, recipe.val) == ("out: v2", "Site A: night", "007")


def test_targets_add_up_and_flags_replace_those_of_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[a]").mkdir()
    save_text(tmp_path / "two.yaml", "target:\n- A\n- 'B: 2'")
    save_text(tmp_path / "one.yaml", "target: '[a]'")
    assert parsed("dru --target 007 --steps 2 --target='B: 2'").target == ["007", "B: 2"]
    assert parsed("dru --config two.yaml").target == ["A", "B: 2"]
    assert parsed("dru --config two.yaml --target C").target == parsed("dru --target [C]").target == "C"
    assert parsed("dru --target [a]").target == parsed("dru --config one.yaml").target == "[a]"


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        ("dru --target T --classes [a] --val_options.split x --public", {"val_options.split", "public"}),
        ("dru --target T --config city2bdd", set()),
        ("dru --target T --dru.masked_view false --dru.mask_ratio 0.1", {"dru.mask_ratio"}),
        ("adapt --target T --source_loss false", {"source_loss"}),
        ("source_only --source S --classes [a] --select last", {"select"}),
        ("mrt --model M --source_schedule.dropout 0 --schedule.dropout 0.1", {"source_schedule.dropout"}),
    ],
)
def test_options_without_effect_are_found(command, idle):
    recipe = parsed(command)
    assert idle_options(recipe, parse_presets(type(recipe), command.split())).keys() == idle


def test_the_launchers_precision_is_honoured_or_refused(monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert uses_bf16(ExecutionOptions(), CPU) and not uses_bf16(ExecutionOptions(precision="float32"), CPU)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    with pytest.raises(UserError, match="--mixed_precision fp16 is not supported"):
        check_launch_options(ExecutionOptions())
    check_launch_options(ExecutionOptions(precision="float32"))
    assert "--precision float32 overrides" in caplog.text


@pytest.mark.parametrize(
    ("device", "asked", "cpu"), [("mps", False, True), ("mps", True, False), ("cuda", False, False)]
)
def test_a_mac_trains_on_its_cpu(monkeypatch, device, asked, cpu):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device(device))
    monkeypatch.setattr(accelerator, "Accelerator", dict)
    if asked:
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", device)
    assert accelerator.new_accelerator()["cpu"] is cpu


def test_from_scratch_all_but_live_batch_norm_is_recomputed():
    detector = as_detector(load_model(reference.DETECTOR)[0], 0, True, Execution(activation_checkpointing=True))
    calls = []
    detector.layer_runner(lambda x: calls.append(x) or x.exp())(torch.ones(1, requires_grad=True)).backward()
    assert len(calls) == 2
    assert detector.layer_runner(backbone.residual_block, has_norms=True) is backbone.residual_block


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.NEAREST])
def test_a_processors_resampling_is_used_and_exported(tmp_path, resample):
    given = shutil.copytree(reference.DETECTOR, tmp_path / "given")
    DeformableDetrImageProcessor.from_pretrained(given, resample=resample).save_pretrained(given)
    detector, preprocessing = first_detector(DetectorOptions(model=str(given), image_size=40), (), 0)
    save_model(detector.stock, preprocessing, tmp_path / "export")
    assert load_preprocessing(str(tmp_path / "export")).resample == resample
    image = np.random.default_rng(0).integers(0, 256, (25, 25, 3), np.uint8)
    ours = normalise([to_unit(resize(torch.from_numpy(image).permute(2, 0, 1), preprocessing), CPU)], preprocessing)
    stock = DeformableDetrImageProcessor.from_pretrained(tmp_path / "export")(
        Image.fromarray(image), return_tensors="pt"
    )
    torch.testing.assert_close(ours.pixels, stock.pixel_values)


def test_of_many_classes_only_the_highest_are_logged():
    step = Step(0, 1)
    step.log_by_class("many", list(map(str, range(1200))), range(1200))
    step.log_by_class("few", "ab", [0, 1])
    assert step.logs == {f"many/{n}": n for n in range(1180, 1200)} | {"few/a": 0, "few/b": 1}


@pytest.mark.parametrize(
    ("selection", "headline", "adabn"),
    [
        ({"step": 4}, "adapted to fog by DRU", True),
        ({"step": 0}, "adapted to fog by AdaBN alone", True),
        ({"step": 0, "is_source": True}, "left unadapted after DRU on fog", False),
    ],
)
def test_the_card_credits_only_what_shaped_the_export(selection, headline, adabn):
    summary = dict.fromkeys(("recipe", "threshold", "nms", "tile", "skipped_steps", "unreadable_images"), 0) | {
        "method": {"title": "DRU", "changes": []},
        "detector": {"title": "RT-DETR"},
        "settings": {},
        "data": {"target": {"name": "fog", "format": "folder", "images": 4, "problems": {}}},
        "changed_inputs": [],
        "further_scores": {},
        "stages": [{"name": "dru", "steps": 4, "chosen": {"norms": "stem"}}],
        "steps": 4,
        "selection": {"is_source": False} | selection,
        "base_model": {"kind": "hub", "name": "org/detector"},
        "setup": dict.fromkeys(("processes", "device", "precision", "attention")),
        "classes": [],
        "versions": {},
    }
    assert facts.headline(summary) == f"RT-DETR {headline}" and ("AdaBN" in facts.overview(summary)) is adabn
