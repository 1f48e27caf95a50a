import numpy as np
import pytest

from hf_daod.core.records import Detections
from hf_daod.pseudo_labels.sources import with_external
from hf_daod.pseudo_labels.thresholds import class_thresholds


def scored(label, *scores):
    return Detections.from_rows([(0, 0, 1, 1, label, score) for score in scores])


@pytest.mark.parametrize("objects", [0.95, 0.5, 0.15])
def test_a_threshold_parts_objects_from_noise_however_sure_the_detector_is(objects):
    (threshold,) = class_thresholds([scored(0, *[objects] * 20, *[objects / 4] * 30)], 1)
    assert objects / 4 < threshold < objects


def test_an_unsure_class_gets_a_lower_threshold_and_an_absent_one_no_labels():
    images = [scored(0, *[0.9] * 50), scored(1, *[0.35] * 10), scored(2, *[0.06] * 40)]
    thresholds = class_thresholds(images, 4)
    assert [len(found.above(thresholds)) for found in images] == [50, 10, 0]
    assert thresholds[1] < 0.35 < thresholds[0] and np.isfinite(class_thresholds([scored(0)], 2)).all()


def test_an_external_label_replaces_the_teachers_box_whatever_its_class():
    own = Detections.from_rows([(0, 0, 0.4, 0.4, 0, 0.9), (0.6, 0.6, 0.9, 0.9, 0, 0.8)])
    assert with_external(own, Detections.from_rows([(0, 0, 0.42, 0.4, 2, 0.5)])).labels.tolist() == [2, 0]
    assert with_external(own, scored(0)).labels.tolist() == [0, 0]
