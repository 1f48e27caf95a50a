import json
import pickle

import datasets
import numpy as np
import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.images.decoding import decode
from hf_daod.data.streams.opening import handles
from tests.data.streams.miniatures import CLASSES, dataset, frames
from tests.data.streams.reading import content, number, opened, taken, written

FRAMES = frames(12)
KINDS = {
    "Dataset": lambda rows: rows.with_format("numpy"),
    "IterableDataset": lambda rows: rows.to_iterable_dataset(3),
    "DatasetDict": lambda rows: datasets.DatasetDict(validation=rows.select([0]), train=rows),
    "IterableDatasetDict": lambda rows: datasets.IterableDatasetDict(
        validation=rows.select([0]).to_iterable_dataset(), train=rows.to_iterable_dataset(2)
    ),
}


@pytest.fixture(scope="module")
def rows():
    return dataset(FRAMES)


@pytest.mark.parametrize("kind", KINDS)
def test_an_object_is_filtered_undecoded_and_resumes(kind):
    data = KINDS[kind](dataset(frames(12, corrupt=["night"])))
    assert handles(data) and not handles([data])
    stream = opened(data, filter="timeofday=daytime", box_format="xywh")
    assert (stream.name, stream.classes) == ("dataset", CLASSES)
    found = [(record.name, content(record), record.annotations.labels.tolist()) for record in stream]
    assert found == [(frame.name, frame.content, frame.labels) for frame in FRAMES[::2]]
    unbroken = taken(stream.endless(1), 9)
    assert sorted(record[0] for record, _ in unbroken[:6]) == [name for name, *_ in found]
    copy = opened(pickle.loads(pickle.dumps(data)), filter="timeofday=daytime", box_format="xywh")
    assert taken(copy.endless(1, json.loads(json.dumps(unbroken[3][1]))), 5) == unbroken[4:]


def test_a_dict_has_splits_and_sizes(rows):
    data = KINDS["DatasetDict"](rows)
    assert opened(data, labels=False, purpose="val").size == 1
    assert opened(data, labels=False, split="all").splits == {"validation": 1, "train": 12}
    with pytest.raises(UserError, match="DatasetDict 'dataset' has no split 'test'"):
        opened(data, split="test")


def test_the_revision_is_the_contents_wherever_it_lies(rows, tmp_path):
    rows.save_to_disk(tmp_path)
    stream = opened(rows, box_format="xywh")
    assert opened(datasets.load_from_disk(tmp_path), box_format="xywh").revision == stream.revision
    relabelled = rows.map(lambda own: {"objects": own | {"category": [0, 0]}}, input_columns="objects")
    for other in (rows.select(range(11)), dataset(frames(12, size=(90, 60))), relabelled):
        with pytest.raises(UserError, match="changed since this run began"):
            next(opened(other, box_format="xywh").endless(0, next(stream.endless(0))[1]))


def test_take_and_skip_give_the_rows_that_the_caller_sees(rows):
    shards = rows.to_iterable_dataset(3)
    assert [number(record) for record in opened(shards.take(5), labels=False)] == list(range(5))
    assert [number(record) for record in opened(shards.skip(5), labels=False)] == list(range(5, 12))


def test_images_that_a_map_has_decoded_keep_their_pixels(rows):
    halved = rows.take(2).to_iterable_dataset().map(lambda row: {"image": row["image"].reduce(2)})
    for record, row in zip(opened(halved, labels=False), halved, strict=True):
        assert np.array_equal(decode(record), row["image"])


def test_images_given_by_path_and_classes_given_by_name(tmp_path):
    written(tmp_path, {frame.name: frame.content for frame in FRAMES[:2]})
    data = datasets.Dataset.from_list(
        [{"image": str(tmp_path / own.name), "objects": own.objects} for own in FRAMES[:2]]
    )
    for each in (data, data.cast_column("image", datasets.Image())):
        stream = opened(each, box_format="xywh")
        assert (stream.classes, list(map(content, stream))) == (CLASSES, [frame.content for frame in FRAMES[:2]])


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"text": ["a"]}, "no images in 'image'"), ({"image": [3]}, "'image' of row 0 .* no image"), ({}, "no images")],
)
def test_an_object_without_images_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        opened(datasets.Dataset.from_dict(columns))
