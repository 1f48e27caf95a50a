import json
import shutil
from itertools import islice

import pytest

import hf_daod
from hf_daod.data.inspection import IDLE_KEYS
from hf_daod.data.joining import join
from tests.data.reading import names, read
from tests.miniatures import Scene, write_coco, write_images


@pytest.mark.parametrize("streamed", [False, True])
def test_a_pass_has_every_image_of_every_part_and_resumes(tmp_path, streamed):
    first, second = write_images(tmp_path / "a/images", 2), write_images(tmp_path / "b/images", 5)
    second = shutil.make_archive(second, "zip", second) if streamed else second
    parts = [read(each, labels=False) for each in (first, second)]
    both = join(parts)
    assert len(set(names(both))) == both.size == 7 and names(both)[0] == f"images/{names(parts[0])[0]}"
    drawn = [(record.name, cursor) for record, cursor in islice(both.endless(seed=1), 14)]
    assert sorted(name for name, _ in drawn[:7]) == sorted(name for name, _ in drawn[7:]) == sorted(names(both))
    resumed = both.endless(seed=1, cursor=json.loads(json.dumps(drawn[3][1])))
    assert [record.name for record, _ in islice(resumed, 10)] == [name for name, _ in drawn[4:]]


def test_inspect_shows_what_a_class_map_does(tmp_path):
    box = (10, 20, 40, 50)
    root = write_coco(tmp_path, {"train": [Scene((("car", box), ("bus", box), ("person", box)))]})
    found = hf_daod.inspect(root, class_map={"Bus": "car", "person": None, "vann": "car"})
    assert found.boxes == {"car": 2} and found.class_map == {"bus": "car", "person": None}
    assert found.problem_files[IDLE_KEYS] == ["vann"] and "bus" not in found.classes
    with pytest.raises(hf_daod.UserError, match="can't be of the type int"):
        hf_daod.inspect(3)
