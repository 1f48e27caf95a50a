"""Each case's detector and images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hf_daod
from benchmarks.accuracy.plan import PHOTOGRAPHS, SAFETY, Case
from hf_daod.core.files import atomic
from hf_daod.core.run_folder import RunFolder
from hf_daod.models.storage import save_model
from hf_daod.recipe.demo.scenes import make_scene
from hf_daod.runs.inputs.detector import DetectorOptions, first_detector

_SHARE_WITH_OBJECTS = {"no shift": 1, "sparse": 0.1, "empty": 0}
_TARGET_SCENES = 200


@dataclass(frozen=True)
class Data:
    model: Path
    source: Path | None
    target: Path
    val: Path
    val_split: str | None = "val"


def _write_clear_scenes(folder: Path, share_with_objects: float) -> None:
    """None of them is a scene that the source detector learnt."""
    with atomic(folder) as draft:
        draft.mkdir()
        for index in range(_TARGET_SCENES):
            empty = index >= share_with_objects * _TARGET_SCENES
            make_scene(np.random.default_rng([2, index]), False, empty).image.save(draft / f"{index}.png")


def _narrowed_detr(folder: Path, labelled: Path, image_size: int) -> Path:
    """As `--classes` and `--image_size` leave it."""
    if not folder.exists():
        options = DetectorOptions(model="facebook/detr-resnet-50", image_size=image_size)
        detector, preprocessing = first_detector(options, hf_daod.inspect(labelled).classes, 0, may_add_classes=False)
        with atomic(folder) as draft:
            save_model(detector.stock, preprocessing, draft)
    return folder


def prepare(case: Case, output: Path, blood: Path, pairs: Path, photographs: Path) -> Data:
    """The safety cases use the demo's detector. Without a shift, they are scored on its own validation scenes."""
    if case.name in PHOTOGRAPHS:
        name, _, size = case.name.partition(" at ")
        train, val = (photographs / name / split for split in ("train", "val"))
        return Data(_narrowed_detr(output / case.name / "detector", val, int(size or 256)), None, train, val, None)
    if case.name == "blood":
        return Data(blood / "pbc_detector", blood / "pbc", blood / "bccd", blood / "bccd", "val+test")
    if case.section != SAFETY:
        return Data(*(pairs / case.name / part for part in ("detector", "source", "target", "target")))
    demo = RunFolder(output / "scenes-source")
    if not demo.summary.exists():
        hf_daod.adapt("source_only", output=demo.path)
    clear, foggy = (demo.path / "scenes" / weather for weather in ("clear", "foggy"))
    if case.name == "foggy scenes":
        return Data(demo.model, clear, foggy, foggy)
    if not (target := output / "scenes" / case.name).exists():
        _write_clear_scenes(target, _SHARE_WITH_OBJECTS[case.name])
    return Data(demo.model, clear, target, clear)
