"""The text files that Ultralytics writes with `save_txt=True save_conf=True`: one for each image with a detection."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hf_daod.core.errors import UserError
from hf_daod.core.records import Detections
from hf_daod.data.cleaning import clean_boxes, log_problems
from hf_daod.data.files.label_files import parse_numbers, read_lines
from hf_daod.data.files.tree import Tree, files_by_folder
from hf_daod.data.formats.yolo.labels import NAME_LISTS, parse_row
from hf_daod.data.formats.yolo.names import YAML_SUFFIXES, Schema, names_of_folder, read_schema, read_yaml

_BOX, _TURNED_BOX = 4, 8  # values
_ROWS_TO_TELL_POSES = 3


class YoloRun(NamedTuple):
    labels: str  # the folder
    label_files: list[str]
    name_files: list[str]


class _Row(NamedTuple):
    shape: list[str]  # the words for the class, and for a box or a polygon
    score: float
    where: str


def find_run(folder: Path) -> YoloRun:
    """From a run's folder, or from its `labels`.

    Names count only in those two. A data.yaml further up may be of other data than the model was trained on.
    """
    tree = Tree(folder / "labels" if (folder / "labels").is_dir() else folder)
    homes = [tree.root, tree.root.parent] if tree.root.name == "labels" else [tree.root]
    name_files = [
        file
        for home in homes
        for file in next(files_by_folder(str(home), ()))
        if file.endswith(NAME_LISTS) or (file.lower().endswith(YAML_SUFFIXES) and "names" in read_yaml(file))
    ]
    return YoloRun(str(tree.root), [file for file in tree.ending(".txt") if not file.endswith(NAME_LISTS)], name_files)


def _keypoint_values(file: str) -> int:
    shape = read_yaml(file)["kpt_shape"]
    if not (isinstance(shape, list) and all(str(side).isdecimal() for side in shape)):
        raise UserError(f"{file}: `kpt_shape` should be two whole numbers, such as [17, 3].")
    return math.prod(map(int, shape))


def _split_row(line: str, keypoints: int, where: str) -> _Row:
    """A row is a class, a box or a polygon, any keypoints, a confidence, and from `yolo track` an id."""
    words = line.split()
    values = parse_numbers(words, where)[1:]
    # Coordinates come in pairs, so one value behind them is a confidence, and two are a confidence and an id.
    behind = len(values) - _BOX - keypoints if keypoints else len(values) % 2
    if not (behind or keypoints) and len(values) > _BOX and values[-1] >= 1 and values[-1].is_integer():
        behind = 2
    if behind not in (1, 2) or (values[-behind] > 1 and values[-behind].is_integer()):
        raise UserError(
            f"{where} has no confidence from 0 to 1, so it may be a true label. A row is `class cx cy w h conf`: "
            "predict again with save_txt=True save_conf=True. A pose model also needs its kpt_shape in a data.yaml."
        )
    if not 0 <= (score := values[-behind]) <= 1:
        raise UserError(f"{where} has the confidence {score:g}, such as a percentage or a logit. Write it from 0 to 1.")
    return _Row(words[: -behind - keypoints], score, where)


def _rows_of(file: str, keypoints: int) -> list[_Row]:
    # Ultralytics appends, so a second run into the same folder repeats each row.
    numbers = {line: number for number, line in read_lines(file) if not line.startswith("#")}
    return [_split_row(line, keypoints, f"{file}, line {number}") for line, number in numbers.items()]


def _refuse_lookalikes(rows: Sequence[_Row], where: str) -> None:
    """What a single row can't show."""
    lengths = {len(row.shape) - 1 for row in rows}
    if len(rows) >= _ROWS_TO_TELL_POSES and len(lengths) == 1 and min(lengths) > _TURNED_BOX:
        raise UserError(
            f"All rows of {where} have {min(lengths)} coordinates, like a pose model's and unlike outlines. "
            "Put the model's data.yaml, with its names and kpt_shape, into that folder."
        )
    if rows and all(row.score == 1 for row in rows):
        raise UserError(
            f"All confidences of {where} are 1, like a track's id or true labels. "
            "Predict again with save_txt=True save_conf=True."
        )


def _detections(rows: Sequence[_Row], schema: Schema, names: list[str], problems: Counter[str]) -> Detections:
    parsed = [parse_row(" ".join(row.shape), schema, row.where) for row in rows]
    boxes, sound = clean_boxes(np.reshape([corners for _, corners in parsed], (-1, 4)), (1, 1), problems)
    labels = np.array([names.index(name) for name, _ in parsed], np.int64)
    return Detections(boxes, labels, np.array([row.score for row in rows])).only(sound)


def read_yolo_detections(folder: Path, where: str) -> tuple[list[str], dict[str, Detections]]:
    """The classes' names, and the detections with relative boxes, by each file's path in `labels` without `.txt`."""
    run = find_run(folder)
    stems = [os.path.relpath(file, run.labels)[: -len(".txt")] for file in run.label_files]
    if not stems:
        raise UserError(
            f"{where} holds no YOLO text files. Give the folder that `yolo predict save_txt=True save_conf=True` "
            "wrote, or a COCO file such as the annotations.json of `hf-daod predict`."
        )
    if inner := next((stem.partition("/labels/")[0] for stem in stems if "/labels/" in stem), None):
        raise UserError(f"{where} holds whole runs. Give one of them, such as {folder / inner}.")
    if not run.name_files:
        raise UserError(
            f"{where} has only the numbers of its classes. Copy the data.yaml that the model was trained with into "
            "that folder, or write the model's own names there, as for one that was trained on COCO:\n"
            "python -c \"from ultralytics import YOLO; print(*YOLO('MODEL.pt').names.values(), sep='\\n')\" "
            f'> "{folder / "classes.txt"}"'
        )
    schema = read_schema(name_file := names_of_folder(run.labels, run.name_files))
    keypoints = _keypoint_values(name_file) if schema.keypoints else 0
    by_file = [_rows_of(file, keypoints) for file in run.label_files]
    rows = [row for own in by_file for row in own]
    _refuse_lookalikes(rows, where)
    # A thin mask's outline may have two points or fewer, which are no centre and size.
    are_outlines = 2 * sum(len(row.shape) - 1 > _BOX for row in rows) > len(rows)
    names, problems = list(schema.names.values()), Counter[str]()
    found = {
        stem: _detections(
            [row for row in own if not are_outlines or len(row.shape) - 1 > _BOX], schema, names, problems
        )
        for stem, own in zip(stems, by_file, strict=True)
    }
    log_problems(where, problems, files={})
    return names, found
