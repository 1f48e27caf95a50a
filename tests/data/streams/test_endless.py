import json
from collections import Counter
from itertools import islice, takewhile

import pytest

from hf_daod.core.errors import UserError
from tests.data.streams.miniatures import bdd100k_files, frames, parquet, parquet_of, webdataset
from tests.data.streams.reading import LAYOUTS, number, opened, taken, written
from tests.loopback_hub import publish_bdd100k

pytestmark = pytest.mark.usefixtures("small_blocks")


def numbers(stream, count):
    return [number(record) for record, _ in islice(stream, count)]


def passes(dataset, shard, count):
    """The frames that a shard gets in each of the first passes."""
    found = [[] for _ in range(count)]
    for record, cursor in takewhile(lambda item: item[1]["pass"] < count, dataset.endless(5, shard=shard)):
        found[cursor["pass"]].append(number(record))
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_pass_is_everything_in_a_new_order_that_the_seed_decides(tmp_path, layout):
    dataset = opened(written(tmp_path, bdd100k_files(30, layout)), labels=False)
    order = numbers(dataset.endless(1), 60)
    assert sorted(order[:30]) == sorted(order[30:]) == list(range(30))
    assert list(range(30)) != order[:30] != order[30:]
    assert order == numbers(opened(tmp_path).endless(1), 60) != numbers(dataset.endless(2), 60)


@pytest.mark.parametrize("files", [1, 8])
def test_a_batch_mixes_distant_rows(tmp_path, files):
    dataset = opened(written(tmp_path, bdd100k_files(80, files=files)), labels=False)
    assert len({frame // 5 for frame in numbers(dataset.endless(0), 4)}) == 4  # row groups


@pytest.mark.parametrize(
    ("layout", "files"),
    [("parquet", 1), ("parquet", 6), ("webdataset", 1), ("webdataset", 6), ("zip", 2), ("fiftyone", 1)],
)
@pytest.mark.parametrize("shard", [(0, 1), (1, 2)])
def test_resuming_anywhere_gives_the_same_stream(tmp_path, layout, files, shard):
    written(tmp_path, bdd100k_files(24, layout, files=files))
    first, second = (opened(tmp_path, filter="timeofday=daytime") for _ in range(2))
    unbroken = taken(first.endless(3, shard=shard), 24)
    for stop, (_, cursor) in enumerate(unbroken[:14], 1):
        saved = json.dumps(cursor)
        assert len(saved) < 300
        assert taken(second.endless(3, json.loads(saved), shard), 10) == unbroken[stop : stop + 10]


@pytest.mark.parametrize("layout", ["parquet", "webdataset"])
def test_starting_and_resuming_read_a_small_part(hub, monkeypatch, tmp_path, layout):
    monkeypatch.setattr("hf_daod.data.streams.storage.stores.BUFFER_BYTES", 32768)
    address = publish_bdd100k(hub, images=240, layout=layout, files=1, size=(160, 120))
    whole = sum(map(len, hub.repos["datasets", "org/bdd100k"].files.values()))
    stream = opened(address, labels=False).endless(0)
    taken(stream, 4)
    assert hub.bytes_sent() < whole / 4
    *_, (_, cursor), following = taken(stream, 200)
    hub.requests.clear()
    if layout == "parquet":  # a tar is read again from its start, so only the cache spares that
        monkeypatch.setenv("HF_DAOD_CACHE", str(tmp_path))
    assert taken(opened(address, labels=False).endless(0, cursor), 1) == [following]
    assert hub.bytes_sent() < whole / 4


@pytest.mark.parametrize(
    ("layout", "files"), [("parquet", 1), ("parquet", 5), ("webdataset", 2), ("webdataset", 5), ("fiftyone", 1)]
)
@pytest.mark.parametrize("shards", [2, 3, 7])
def test_shards_cover_each_pass_once(tmp_path, layout, files, shards):
    dataset = opened(
        written(tmp_path, bdd100k_files(30, layout, files=files)), labels=False, filter="timeofday=daytime"
    )
    for shares in zip(*(passes(dataset, (index, shards), 3) for index in range(shards)), strict=True):
        assert sorted(frame for share in shares for frame in share) == list(range(0, 30, 2))


@pytest.mark.parametrize(("suffix", "write"), [("parquet", parquet), ("tar", webdataset)])
@pytest.mark.parametrize("shards", [2, 4, 5])
def test_no_shard_hangs_when_one_image_is_left(tmp_path, suffix, write, shards):
    written(tmp_path, {f"{number}.{suffix}": write([frame]) for number, frame in enumerate(frames(4))})
    dataset = opened(tmp_path, labels=False, filter="timeofday=night")
    assert [numbers(dataset.endless(0, shard=(index, shards)), 3) for index in range(shards)] == [[1, 1, 1]] * shards


def test_a_shard_reads_only_its_files_and_in_time_all_of_them(hub, monkeypatch):
    monkeypatch.setenv("HF_DAOD_CACHE_GB", "0")
    dataset = opened(publish_bdd100k(hub, images=24, layout="webdataset", files=6), labels=False)
    hub.requests.clear()
    numbers(dataset.endless(0, shard=(1, 3)), 8)
    assert len({request.path for request in hub.requests}) == 2
    assert Counter(numbers(dataset.endless(0, shard=(1, 3)), 24)) == Counter(range(24))


def test_a_cursor_of_another_sharding_is_refused(tmp_path):
    dataset = opened(written(tmp_path, bdd100k_files(6)), labels=False)
    _, cursor = next(dataset.endless(0, shard=(0, 2)))
    with pytest.raises(UserError, match="same number of processes"):
        next(dataset.endless(0, cursor, (0, 3)))


@pytest.mark.parametrize("layout", ["parquet", "fiftyone"])
def test_a_run_keeps_to_its_commit(hub, layout):
    address = publish_bdd100k(hub, images=12, layout=layout)
    commit = hub.repos["datasets", "org/bdd100k"].head
    running = opened(address)
    unbroken = taken(running.endless(0), 30)
    publish_bdd100k(hub, images=20, layout=layout, size=(48, 32))
    assert (opened(address).size, opened(address, revision=commit).size) == (20, 12)
    assert taken(running.endless(0), 30) == unbroken
    assert taken(opened(address).endless(0, unbroken[4][1]), 25) == unbroken[5:]


def test_resuming_after_the_classes_changed_names_the_commit(hub):
    def publish(name):
        row = {"image": frames(1)[0].content, "objects": {"bbox": [[1, 1, 5, 5]], "category": [name]}}
        return hub.publish("org/a", {"a.parquet": parquet_of([row])})

    commit = publish("car")
    _, cursor = next(opened("hf://datasets/org/a", box_format="xywh").endless(0))
    publish("tram")
    with pytest.raises(UserError, match=f"`revision` to {commit}"):
        next(opened("hf://datasets/org/a", box_format="xywh").endless(0, cursor))


def test_resuming_after_local_files_changed_is_refused(tmp_path):
    _, cursor = next(opened(written(tmp_path, bdd100k_files(6)), labels=False).endless(0))
    with pytest.raises(UserError, match="changed since this run began"):
        next(opened(written(tmp_path, bdd100k_files(9)), labels=False).endless(0, cursor))
