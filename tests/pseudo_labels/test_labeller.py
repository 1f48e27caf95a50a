import io
import itertools

import numpy as np
import pytest
from PIL import Image

from hf_daod.core.records import CONFIDENT, Dataset, Detections, Record
from hf_daod.inference.tta import on_common_scale
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.pseudo_labels.labeller import LabelledTarget
from hf_daod.pseudo_labels.labelling import Reading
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
