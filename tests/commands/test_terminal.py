"""What a user's names do to a terminal, and what a stopped command leaves."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

import hf_daod
from hf_daod.commands.main import main
from tests.miniatures import Scene, write_coco, write_images
from tests.reference import DETECTOR
from tests.runs import adapt
from tests.training import shapes
from tests.training.commands import wait_until

COMMAND = [sys.executable, "-m", "hf_daod"]


def test_an_ascii_terminal_gets_the_table_and_no_control_character(tmp_path):
    classes = ["Fußgänger", "a\x1b[2Jb"]
    data = write_coco(tmp_path, {"train": [Scene(tuple((name, (1, 1, 9, 9)) for name in classes))]}, classes)
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    shown = subprocess.run([*COMMAND, "inspect", data], env=plain, capture_output=True, text=True, check=True).stdout
    assert r"Fu\xdfg\xe4nger" in shown and r"a\x1b[2Jb" in shown


def test_a_name_keeps_to_its_column(tmp_path, capsys):
    shapes.picture(0)[0].save(tmp_path / "a\tb\nc\x1b.png")
    main(["predict", f"--model={DETECTOR}", f"--data={tmp_path}"])
    lines = capsys.readouterr().out.splitlines()
    assert lines and all(line.split("\t")[0] == r"a\tb\nc\x1b.png" and line.count("\t") == 6 for line in lines)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_stopped_predict_leaves_nothing_that_its_rerun_keeps(tmp_path, number):
    images, output = write_images(tmp_path / "images", 400), tmp_path / "found"
    flags = ["predict", f"--model={DETECTOR}", f"--data={images}", f"--output={output}", "--pictures=true"]
    with subprocess.Popen([*COMMAND, *flags]) as process:
        wait_until(lambda: any(output.glob(".pictures.partial/*/*")))
        process.send_signal(number)
    assert bool(list(output.iterdir())) == (number == signal.SIGKILL)
    hf_daod.predict(DETECTOR, next(images.rglob("*.*g")), output)
    assert not list(output.glob("*.partial"))


def test_predict_owns_its_files_whichever_of_them_a_kill_had_moved(tmp_path):
    output = tmp_path / "found"
    hf_daod.predict(DETECTOR, write_images(tmp_path / "first", 2), output, pictures=True)
    shutil.copy(output / "detections.json", tmp_path)
    hf_daod.predict(DETECTOR, write_images(tmp_path / "second", 3), output, pictures=True)
    shutil.copy(tmp_path / "detections.json", output)
    assert hf_daod.predict(DETECTOR, tmp_path / "second", output, pictures=True) == output


def test_more_objects_than_queries_are_told(tmp_path):
    crowd = Scene(tuple(("ellipse", (x, y, x + 8, y + 8)) for x in range(0, 90, 9) for y in range(0, 50, 10)))
    data = write_coco(tmp_path / "data", {"train": [crowd] * 2}, ["ellipse"])
    (note,) = adapt("source_only", tmp_path / "run", source=data, steps=1)["unseen_objects"]
    assert "up to 50 objects, and the model finds at most 20" in note
