"""A run leaves alone what it didn't write, and notices when its inputs change."""

import json
import os
import shutil

import pytest
from PIL import Image

import hf_daod
from hf_daod import UserError
from hf_daod.core.run_folder import RunFolder
from hf_daod.data.opening import open_dataset
from hf_daod.reporting.upload import push
from hf_daod.runs.inputs import fingerprints
from hf_daod.runs.inputs.changes import follow_inputs
from hf_daod.runs.migrations import migrate_files
from hf_daod.runs.own_files import OwnFiles
from hf_daod.runs.record import RunRecord
from hf_daod.training.checkpoints import Checkpoints
from tests import miniatures, reference
from tests.runs import adapt, write_shapes
from tests.training.results import contents


def write(folder, files):
    with OwnFiles(folder).writing() as draft:
        for name, text in files.items():
            miniatures.save_text(draft.path / name, text)


def texts(folder):
    return {path.as_posix(): text.decode() for path, text in contents(folder).items() if path.name != ".written"}


def test_a_longer_run_keeps_edits_and_a_finished_one_refuses_other_inputs(tmp_path, caplog):
    model, data = shutil.copytree(reference.DETECTOR, tmp_path / "detector"), write_shapes(tmp_path / "data")
    target, run = miniatures.write_images(tmp_path / "target"), tmp_path / "out: v2"
    options = {"model": model, "target": target, "val": data, "config": "paper", "evaluate_every": 0, "steps": 1}
    first = adapt("mean_teacher", run, **options)
    card = (run / "model/README.md").read_text()
    assert "validation labels decided nothing" in card

    shutil.copytree(target.rename(tmp_path / "moved"), target, copy_function=shutil.copy)
    os.utime(model / "model.safetensors", (1, 1))
    assert adapt("mean_teacher", run, **options) == first

    miniatures.save_image(target / "more.png")
    with pytest.raises(UserError, match=r"--target has changed in its images \(4 images then, 5 now\).*larger --steps"):
        adapt("mean_teacher", run, **options)

    labels = json.loads((path := data / "annotations/instances_val.json").read_text())
    miniatures.save_json(path, labels | {"annotations": labels["annotations"][:1]})
    (run / "model/README.md").write_text(card + "Mine.")
    (run / "model/LICENSE").write_text("MIT")
    weights = (run / "model/model.safetensors").read_bytes()
    longer = adapt("mean_teacher", run, **options | {"steps": 2})
    assert (run / "model/model.safetensors").read_bytes() != weights
    assert [(run / "model" / name).read_text() for name in ("README.md", "LICENSE")] == [card + "Mine.", "MIT"]
    assert "now describes other weights" in caplog.text and "--val has changed in its labels" in caplog.text
    assert "| Changed after training began | --target |" in (run / "model/README.new.md").read_text()
    assert list(longer["scores"]["before"]["per_class_AP50"]) == ["rectangle"]
    with pytest.raises(UserError, match="describes other weights"):
        push(run, "tester/detector")

    (model / "model.safetensors").write_bytes((run / "model/model.safetensors").read_bytes())
    with pytest.raises(UserError, match=r"--model has changed in its model\.safetensors\. .*restore them\.$"):
        adapt("mean_teacher", run, **options | {"steps": 3})


def test_edited_results_survive_and_unedited_ones_are_replaced(tmp_path):
    folder, names = RunFolder(tmp_path), ("report.html", "config.yaml", "model/config.json", "model/model.safetensors")
    write(folder, dict.fromkeys(names, "first"))
    for name in ("report.html", "model/config.json"):
        (tmp_path / name).write_text("mine")
    for text in ("second", "third"):
        write(folder, dict.fromkeys(names, text))
    assert texts(tmp_path) == dict.fromkeys((*names, "report.new.html"), "third") | {
        "report.html": "mine",
        "model/config.edited.json": "mine",
    }


def test_removing_a_model_leaves_what_the_user_added(tmp_path):
    folder = RunFolder(tmp_path)
    write(folder, {"stages/last/model.safetensors": "weights", "stages/other/model.safetensors": "weights"})
    (folder.stage("last") / "notes.txt").write_text("mine")
    for name in ("last", "other"):
        OwnFiles(folder).remove_model(folder.stage(name))
    assert texts(tmp_path) == {"stages/last/notes.txt": "mine"} and not folder.stage("other").exists()


@pytest.mark.parametrize(("card_time", "kept_as"), [(300, "README.md"), (100, "README.earlier.md")])
def test_the_card_of_a_run_without_a_ledger_is_never_lost(tmp_path, card_time, kept_as):
    for name, time in (("model/model.safetensors", 100), ("model/README.md", card_time), ("summary.json", 200)):
        os.utime(miniatures.save_text(tmp_path / name, f"old {name}"), (time, time))
    migrate_files(RunFolder(tmp_path), {"format_version": 1, "steps": {}})
    write(RunFolder(tmp_path), {"model/model.safetensors": "new"})
    found = texts(tmp_path / "model")
    assert found.pop(kept_as) == "old model/README.md" and found.pop("model.safetensors") == "new"
    assert list(found) == ["README.new.md"] * (kept_as == "README.md")


def test_a_checkpoint_under_the_users_name_is_not_pruned(tmp_path):
    own = miniatures.save_text(tmp_path / "step-000000001 best.safetensors", "mine")
    Checkpoints(tmp_path, 1).save(2, {}, {})
    assert own.read_text() == "mine"


@pytest.mark.parametrize("name", ["stages/start/notes.txt", "logs/job.out", "model/LICENSE"])
@pytest.mark.parametrize("data", [{}, {"model": reference.DETECTOR, "target": "images"}])
def test_an_output_with_files_in_the_runs_places_is_refused(tmp_path, name, data):
    miniatures.save_text(tmp_path / name, "mine")
    with pytest.raises(UserError, match=f"{name.partition('/')[0]} exists, and is not part of a run"):
        hf_daod.adapt("dru", output=tmp_path, **data)
    assert texts(tmp_path) == {name: "mine"}


@pytest.mark.parametrize(
    ("output", "flag"),
    [("model", "model"), ("link/a", "target"), ("source/run", "source"), ("val/val/run", "val")],
)
def test_an_output_inside_an_input_is_refused(tmp_path, output, flag):
    inputs = {
        "model": shutil.copytree(reference.DETECTOR, tmp_path / "model"),
        "target": miniatures.write_images(tmp_path / "target"),
        "source": write_shapes(tmp_path / "source"),
        "val": write_shapes(tmp_path / "val") / "annotations/instances_val.json",
    }
    (tmp_path / "link").symlink_to(inputs["target"])
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"would lie in --{flag} "):
        adapt("mrt", tmp_path / output, **inputs)
    assert contents(tmp_path) == before


def test_an_oversized_target_image_stops_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_daod.data.images.decoding.MAX_PIXELS", 80_000_000)  # a larger file takes too long to write
    target = miniatures.write_images(tmp_path / "target")
    Image.new("1", (12000, 9000)).save(target / "zz.png")
    with pytest.raises(UserError, match=r"--target: .*zz\.png is past the limit"):
        adapt("dru", tmp_path / "run", target=target)
    assert not (tmp_path / "run").exists()


def half_done(prints):
    return RunRecord("dru", {}, {}, {"dru": 4}, {"dru": 4}, 1, [], inputs=prints)


def follow(record, target):
    datasets = {"target": open_dataset(target, labels=False)}
    follow_inputs(record, {"target": fingerprints.of_dataset(datasets["target"])}, datasets, RunFolder(target.parent))


def test_a_half_done_run_goes_on_with_mended_data_but_not_with_other_data(tmp_path, caplog):
    target = miniatures.write_images(tmp_path / "target", 2)
    torn = [miniatures.save_text(target / f"torn{number}.png", "torn") for number in range(6)]
    follow(record := half_done({}), target)
    assert "can't tell whether they have changed" in caplog.text and not record.changed_inputs
    miniatures.save_image(torn.pop())
    for path in torn:
        path.unlink()
    follow(record, target)
    assert "(8 images then, 3 now). The run goes on" in caplog.text and record.changed_inputs == ["target"]
    for path in target.iterdir():
        Image.new("RGB", (9, 9)).save(path)
    with pytest.raises(UserError, match="other inputs: --target has changed in its images"):
        follow(record, target)


def test_fingerprints_see_equal_lengths_and_read_few_images(tmp_path, monkeypatch):
    read, digest = [], fingerprints.file_digest
    monkeypatch.setattr(fingerprints, "file_digest", lambda path: read.append(path) or digest(path))
    prints = []
    for colour in ("red", "blue"):
        for number in range(192):
            Image.new("RGB", (2, 2), colour).save(tmp_path / f"{number}.bmp")
        own = {"target": fingerprints.of_dataset(open_dataset(tmp_path, labels=False))}
        prints.append(own | fingerprints.of_files(None, str(miniatures.save_text(tmp_path / ".found", colour))))
    assert len(read) == 2 * (64 + 1)
    assert list(fingerprints.changes(*prints).values()) == [
        "--target has changed in its images",
        "--pseudo_labels has changed in its detections",
    ]
