import json
import pickle
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_daod.core.errors import UserError
from hf_daod.data.classes import mapped_names, match_classes
from hf_daod.data.indexed import endless_order
from tests.data.reading import CAR, ONE_CAR, objects, read
from tests.miniatures import Scene, write_coco, write_kitti, write_yolo

BOX = CAR[1]


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(size=st.integers(1, 20), shards=st.integers(1, 7), seed=st.integers(-5, 2**40))
def test_shards_together_cover_each_pass_once(size, shards, seed):
    streams = [islice(endless_order(size, seed, None, (rank, shards)), 3 * size) for rank in range(shards)]
    dealt = [index for step in zip(*streams, strict=True) for index, _ in step]
    for start in range(0, len(dealt), size):
        assert sorted(dealt[start : start + size]) == list(range(size))


def test_order_follows_seed_and_resumes_from_a_cursor(tmp_path):
    dataset = match_classes(read(write_yolo(tmp_path, {"train": 9})), ["car"])

    def take(source, seed, cursor=None, count=18):
        return [(record.id, after) for record, after in islice(source.endless(seed, cursor, (1, 2)), count)]

    first = take(dataset, 0)
    assert first == take(pickle.loads(pickle.dumps(dataset)), 0) != take(dataset, 1)
    assert [id_ for id_, _ in first[:9]] != [id_ for id_, _ in first[9:]]
    assert take(dataset, 0, json.loads(json.dumps(first[6][1])), 11) == first[7:]
    assert take(dataset, 0, 10**15, 1)[0][1] == 10**15 + 1


def test_changing_a_record_leaves_the_dataset_alone(tmp_path):
    dataset = read(write_coco(tmp_path, ONE_CAR))
    dataset[0].annotations.boxes[:] = 0
    assert objects(dataset) == [[CAR]]


@pytest.fixture
def street(tmp_path):
    classes = ("Van", "Car", "traffic_light", "Tram")
    return read(write_coco(tmp_path, {"train": [Scene(tuple((name, BOX) for name in classes))]}, classes))


def test_classes_match_by_name_and_the_rest_is_logged_once(street, caplog):
    matched = match_classes(street, ["bus", "traffic light", "car"])
    assert objects(matched) == objects(matched) == [[("car", BOX), ("traffic light", BOX)]]
    assert (matched.classes, matched.category_ids) == (("bus", "traffic light", "car"), (5, 3, 2))
    assert caplog.text.count("Van, Tram") == 1


def test_map_renames_merges_and_drops(street, caplog):
    class_map = {"van": "Car", "TRAM": "train", "traffic light": None, "absent": "car"}
    assert mapped_names(street, class_map) == ("Car", "train")
    matched = match_classes(street, ["car", "train", "traffic light"], class_map)
    assert objects(matched) == [[("car", BOX), ("car", BOX), ("train", BOX)]]
    assert (matched.category_ids, caplog.text) == ((2, 4, 5), "")
    with pytest.raises(UserError, match="--class_map drops every class"):
        mapped_names(street, dict.fromkeys(street.classes))


def test_no_shared_class_names_both_lists(street):
    with pytest.raises(UserError, match=r"Van, Car, traffic_light, Tram.*RBC, WBC.*--class_map"):
        match_classes(street, ["RBC", "WBC"])


def test_a_region_for_every_class_survives_matching(tmp_path):
    dataset = read(write_kitti(tmp_path, {"train": [Scene((CAR,), crowds=(CAR,))]}))
    assert objects(match_classes(dataset, ["bus", "car"])) == [[CAR, (None, BOX)]]
