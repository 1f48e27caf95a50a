import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image

from hf_daod.core.records import CONFIDENT, Dataset, Detections, Record
from hf_daod.core.run_folder import RunFolder
from hf_daod.inference.tta import on_common_scale
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.pseudo_labels.labeller import LabelledTarget, labeller_inputs
from hf_daod.pseudo_labels.labelling import Reading
from hf_daod.runs.migrations import migrate_files
from hf_daod.shared_work import SharedWork
from tests import reference


class Rows(Dataset):
    name, format, size = "rows", "parquet", None

    def __init__(self, images):
        self.records = [Record("frame.png", number, image, None) for number, image in enumerate(images)]

    def __iter__(self):
        return iter(self.records)

    def endless(self, *_):
        return ((record, None) for record in itertools.cycle(self.records))


def png(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(file, "png")
    return file.getvalue()


def test_rows_of_one_name_get_their_own_boxes_and_an_unreadable_one_none(tmp_path):
    labeller = reference.detector()
    labeller.threshold = 0.02

    def labelled(images, name):
        loaded = labeller, Preprocessing(size_rule(64))
        target = LabelledTarget(Rows(images), lambda: loaded, labeller.classes, {}, SharedWork(tmp_path / name))
        target.label_what_is_read(Reading(0, 1000))
        return [record.external for record in target]

    first, broken, second = labelled([png(0), b"no image", png(1)], "all")
    assert not broken and not np.allclose(first.scores[:3], second.scores[:3])
    np.testing.assert_array_equal(labelled([png(1)], "one")[0].rows(), second.rows())


@pytest.mark.parametrize("threshold", [0.1, 0.7])
def test_a_labellers_threshold_lands_on_ours(threshold):
    found = Detections(np.zeros((3, 4)), np.zeros(3, int), np.array([0, threshold, 1]))
    np.testing.assert_allclose(on_common_scale(found, threshold).scores, [0, CONFIDENT, 1])


def test_format_2s_labels_are_taken_up_without_the_labeller(tmp_path):
    folder, images, row = RunFolder(tmp_path), Rows([png(0)]), [0, 0, 0.5, 0.25, 1, 0.75]
    record = {"format_version": 2, "steps": {}, "classes": ["a", "b"], "requested": {"labeller": "org/name"}}
    record["inputs"] = {"target": {"parts": {"images": "0"}}}
    heading = {"key": {"target": {"images": "0"}}, "known": [False, True], "done": 0}
    lines = map(json.dumps, (heading, {"done": 1, "images": [[images.records[0].key, [row]]]}))
    folder.stages.mkdir()
    (old := folder.stages / "labeller.jsonl").write_text("\n".join([*lines, '{"done": 2, "ima']))
    migrate_files(folder, record)
    work = SharedWork.open(folder.labels, labeller_inputs(record))
    target = LabelledTarget(images, lambda: pytest.fail("the labeller was loaded"), record["classes"], {}, work)
    target.label_what_is_read(Reading(0, 10))
    assert target.known == [False, True] and not old.exists()
    assert [each.external.rows().tolist() for each in target] == [[row]]
