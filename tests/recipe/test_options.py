"""Flags, presets and users' mistakes."""

import re
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from hf_daod.commands.main import main
from hf_daod.methods.adapt import TEACHER
from hf_daod.methods.mean_teacher import TeacherConfig
from hf_daod.recipe.catalog import RECIPES, load_recipe
from hf_daod.recipe.config import Recipe
from hf_daod.recipe.credits import method_changes
from hf_daod.recipe.parsing import parse
from hf_daod.runs.lengths import stage_steps
from hf_daod.runs.plan import Scale
from hf_daod.training.optimization import OptimizerConfig
from tests import miniatures, reference

PUBLISHED = RECIPES.keys() - {"adapt"}
# The papers' table: images of the source and the target, epochs (and that of the drop), and the rest by name.
PAPERS = {
    "city2foggy": {
        "sizes": (2975, 2975),
        "mrt": [(50, 40), (40, 30), (80, None)],
        "teaching": (2e-4, 10, 40, 0.5, 0.45, True),
        "source_only": (80, 60),
        "dru": (30, 0.999),
        "mean_teacher": (30, 0.999),
    },
    "city2bdd": {
        "sizes": (2975, 36728),
        "mrt": [(80, 60), (20, None), (20, None)],
        "teaching": (2e-5, 5, 10, 0.9, 0.6, False),
        "source_only": (80, 60),
        "dru": (5, 0.9996),
        "mean_teacher": (5, 0.9996),
    },
    "sim2city": {
        "sizes": (10000, 2975),
        "mrt": [(50, 40), (40, 20), (20, None)],
        "teaching": (2e-4, 10, 10, 0.5, 0.5, False),
        "source_only": (25, 20),
        "dru": (35, 0.999),
        "mean_teacher": (30, 0.999),
    },
}


def sized(source, target):
    return {"source": SimpleNamespace(size=source), "target": SimpleNamespace(size=target)}


def epochs_and_drop(schedule):
    return schedule.epochs, schedule.drop_at and schedule.drop_at * schedule.epochs


@pytest.mark.parametrize("preset", PAPERS)
def test_presets_are_the_papers(preset):
    paper, recipes = PAPERS[preset], {name: parse(load_recipe(name), ["--config", preset]) for name in PUBLISHED}
    assert {(r.batch_size, r.image_size, r.max_image_size, r.select) for r in recipes.values()} == {
        (8, 800, 1333, "last")
    }
    assert {r.optimizer for r in recipes.values()} == {OptimizerConfig(1e-4, 0.5, 0.1)}
    assert {recipes[name].schedule.learning_rate for name in ("source_only", "dru", "mean_teacher")} == {2e-4}
    assert recipes["dru"].teacher == TeacherConfig(alpha=paper["dru"][1]) and not recipes["mrt"].teacher.needs_survey
    assert not any(map(method_changes, recipes.values()))
    assert epochs_and_drop(recipes["source_only"].schedule) == paper["source_only"]
    for name in ("dru", "mean_teacher"):
        assert (recipes[name].schedule.epochs, recipes[name].teacher.alpha) == paper[name]
    mrt, epoch = recipes["mrt"], min(paper["sizes"]) // 8
    assert [epochs_and_drop(stage.schedule) for stage in mrt.plan()] == paper["mrt"]
    assert [stage.schedule.dropout for stage in mrt.plan()] == [0.1, 0, 0]
    steps = stage_steps(mrt, sized(*paper["sizes"]))
    assert steps["source_only"] == paper["mrt"][0][0] * (paper["sizes"][0] // 8)
    scale = Scale(steps["teaching"], epoch, (666, 1333))
    assert mrt.thresholds.resolved(scale).every == epoch and mrt.teacher.alpha == 0.9996
    assert vars(mrt.discriminators) == {"backbone": 0.3, "encoder": 1, "decoder": 1}
    assert mrt.mae_schedule.learning_rate == mrt.schedule.learning_rate
    assert paper["teaching"] == (
        mrt.schedule.learning_rate,
        mrt.mae.resolved(scale).steps / epoch,
        mrt.retraining.resolved(scale).every / epoch,
        mrt.thresholds.gain,
        mrt.thresholds.ceiling,
        mrt.teacher.class_only,
    )


def test_steps_and_epochs_are_shared_in_the_papers_proportions():
    data = sized(800, 80)
    assert stage_steps(parse(load_recipe("mrt"), ["--config=paper", "--steps=1700"]), data) == {
        "source_only": 500,
        "mae": 400,
        "teaching": 800,
    }
    assert stage_steps(parse(load_recipe("mrt"), ["--config=paper", "--epochs=17"]), data) == {
        "source_only": 500,
        "mae": 40,
        "teaching": 80,
    }
    assert stage_steps(parse(load_recipe("mrt"), ["--config=paper", "--steps=30", "--model=m"]), data) == {
        "mae": 10,
        "teaching": 20,
    }


def test_flags_override_files_and_later_files_earlier_ones(tmp_path):
    (tmp_path / "a.yaml").write_bytes(
        "\ufeffseed: 3\r\ndru: {window: 4}\r\nschedule:\r\n  learning_rate: 1e-3\r\n".encode()
    )
    recipe = parse(load_recipe("dru"), ["--batch_size", "2", "--config", "city2foggy", f"--config={tmp_path}/a.yaml"])
    assert (recipe.batch_size, recipe.seed, recipe.dru.window, recipe.dru.mask_block) == (2, 3, 4, 64)
    assert (recipe.schedule.learning_rate, recipe.schedule.epochs) == (1e-3, 30)


MISTAKES = {
    "dru --model {model} --target {images} --source {coco}": "dru uses no source data",
    "dru --target {images}": "needs --model",
    "dru --model {model}": "needs --target",
    "dru --model {model} --target {images} --batchsize 2": "Did you mean --batch_size",
    "dru --model {model} --target {images} --alpha 0.9": "Did you mean --teacher.alpha",
    "dru --model {model} --target {images} --dru.windw 3": "Did you mean --dru.window",
    "dru --model {model} --target {images} --config {typo}": "Did you mean --batch_size",
    "dru --model {model} --target {images} --teacher.alpha 2": "--teacher.alpha must be",
    "dru --model {model} --target {images} --steps many": "steps",
    "dru --model {model} --target {images} --steps 2 --epochs 2": "not both",
    "dru --model {model} --target {images} --backbone resnet18": "new detector",
    "dru --model {model} --target {images} --accumulation 3": "multiple of 3",
    "dru --model {model} --target {images} --val {images}": "has no labels",
    "dru --model {model} --target {images} --val {coco}": "share no class.*car.*triangle.*--class_map",
    "dru --model {model} --target {coco} --target_options.split test": "--target: .*train.*--target_options.split",
    "dru --model {model} --target {images}/absent": "absent doesn't exist",
    "dru --model {images} --target {images}": "--model .*config.json",
    "adapt --config paper": "Use dru or mrt",
    "adapt --target {images}": "adapt needs --model",
    "dru --config city2fogy": "Did you mean city2foggy",
    "dru --config city2foggy": "needs its data",
    "mrt --model {model} --source {coco} --target {images}": "share no class",
    "mrt --source {coco} --target {images} --stages teach": "--stages has teach",
    "mrt --source {coco} --target {images} --stages teaching": "needs --model",
    "evaluate --data {coco}": "either --model or --detections",
    "evaluate --data {coco} --model {model}": "share no class",
    "evaluate --data {coco} --modle x": "Did you mean --model",
    "evalute": "Did you mean evaluate",
}


@pytest.mark.parametrize(("command", "message"), MISTAKES.items())
def test_a_mistake_ends_in_one_message_and_leaves_no_run(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    places = {
        "model": reference.DETECTOR,
        "images": miniatures.write_images(tmp_path / "images"),
        "coco": miniatures.write_coco(tmp_path / "coco"),
        "typo": miniatures.save_text(tmp_path / "typo.yaml", "batchsize: 2"),
    }
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        main([word.format(**places) for word in command.split()])
    assert not list(tmp_path.glob("runs/**/*.json"))


def test_help_and_file_commands_import_no_torch(tmp_path):
    data = miniatures.write_coco(tmp_path)
    code = "import sys; from hf_daod.commands.main import main; main([]); main(['inspect', sys.argv[1], '--json'])"
    code += "; assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, data], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "source_only" in done.stdout and '"format": "coco"' in done.stdout


@pytest.mark.parametrize("command", [*RECIPES, "inspect", "evaluate", "predict", "convert", "export", "push"])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as exit_:
        main([command, "--help"])
    assert exit_.value.code == 0 and f"hf-daod {command}" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_opens_with_the_usual_flags(recipe, capsys):
    with pytest.raises(SystemExit):
        main([recipe, "--help"])
    usual = re.findall(r"--(\w+) [A-Z]", capsys.readouterr().out.partition("\noptions:")[0])
    assert usual[0] == "model" and {"output", "steps"} < set(usual) and len(set(usual)) <= 12
    assert ("source" in usual) == (recipe not in ("dru", "mean_teacher"))


def test_presets_reach_a_users_own_recipe_by_its_groups_and_its_bases():
    @dataclass(frozen=True, kw_only=True)
    class Own(Recipe):
        name = "own"
        teacher: TeacherConfig = TEACHER
        mae: str = "not MRT's group"

        def plan(self):
            return []

    @dataclass(frozen=True, kw_only=True)
    class Derived(load_recipe("mrt")):
        name = "derived"

    own, derived = (parse(recipe, ["--config=city2foggy"]) for recipe in (Own, Derived))
    assert (own.teacher, own.image_size, own.mae) == (TeacherConfig(alpha=0.999), 800, Own.mae)
    assert vars(derived) == vars(parse(load_recipe("mrt"), ["--config=city2foggy"]))


def test_a_benchmark_gives_adapt_its_data_and_leaves_its_method():
    recipe, plain = parse(load_recipe("adapt"), ["--config=city2foggy"]), load_recipe("adapt")()
    assert recipe.target_options.fog == 0.02 and not method_changes(recipe)
    assert (recipe.schedule, recipe.optimizer, recipe.select) == (plain.schedule, plain.optimizer, "auto")


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--model m", {"adapt": 300}),
        ("--model m --source s", {"adapt": 800}),
        ("--model m --source s --schedule.epochs 2", {"adapt": 20}),
        ("--source s", {"source_only": 5000, "adapt": 800}),
    ],
)
def test_the_stages_of_adapt(flags, steps):
    assert stage_steps(parse(load_recipe("adapt"), flags.split()), sized(800, 80)) == steps
