import multiprocessing
import os
import random
import signal
import stat
import time
from itertools import count

import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.streams.storage.downloads import DownloadCache
from tests.data.streams.miniatures import frames, image_folder
from tests.data.streams.reading import LAYOUTS, content, opened, taken
from tests.loopback_hub import publish_bdd100k

LIMIT = 100_000  # bytes


@pytest.fixture(autouse=True)
def folder(_served, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DAOD_CACHE", str(tmp_path))
    return tmp_path / "downloads"


def entries(folder):
    return [path for path in folder.iterdir() if not path.name.startswith(".")]


def file_requests(hub):
    return [request.path for request in hub.requests if "/resolve/" in request.path]


def content_of(key):
    chance = random.Random(key)
    return chance.randbytes(chance.randint(1, 20_000))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_second_pass_and_a_second_validation_request_no_file(hub, layout):
    address = publish_bdd100k(hub, images=8, layout=layout, files=2)
    dataset = opened(address, filter="timeofday=daytime", box_format="xywh")
    stream = dataset.endless(0)
    taken(stream, 4)
    assert file_requests(hub)
    hub.requests.clear()
    taken(stream, 8)
    assert not hub.requests
    for again in (dataset, opened(address, filter="timeofday=daytime", box_format="xywh")):
        assert [content(record) for record in again] == [frame.content for frame in frames(8)[::2]]
    assert not file_requests(hub)


def test_a_new_commit_is_not_served_from_the_old_one(hub):
    for image in (b"old", b"new"):
        hub.publish("org/a", {"a.jpg": image})
        assert [content(record) for record in opened("hf://datasets/org/a")] == [image]


def test_private_images_are_for_their_owner_and_a_valid_token(hub, folder):
    hub.publish("tester/private", image_folder(frames(2)), private=True)
    umask = os.umask(0)
    try:
        taken(opened("hf://datasets/tester/private", labels=False).endless(0), 2)
    finally:
        os.umask(umask)
    assert entries(folder) and not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *entries(folder)])
    with hub.in_process(None), pytest.raises(UserError, match="hf auth login"):
        opened("hf://datasets/tester/private", labels=False)


def test_the_least_recently_used_make_room(folder, monkeypatch):
    monkeypatch.setenv("HF_DAOD_CACHE_GB", str(LIMIT / 1e9))
    cache, asked = DownloadCache(), []
    for key in ["first", *(each for number in range(20) for each in (str(number), "first")), "0", "19"]:
        cache.get(key, lambda key=key: asked.append(key) or bytes(12_000))
        for path in entries(folder):  # a second passes: the file system's clock is too coarse for this loop
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
    assert asked == ["first", *map(str, range(20)), "0"]
    assert cache.get("too large", lambda: bytes(LIMIT)) == bytes(LIMIT)
    assert 0 < sum(path.stat().st_size for path in entries(folder)) <= LIMIT


def test_a_damaged_entry_is_downloaded_again(folder):
    DownloadCache().get("a", lambda: b"whole")
    (entry,) = entries(folder)
    entry.write_bytes(entry.read_bytes()[:-2] + b"\0\0")
    assert DownloadCache().get("a", lambda: b"whole") == b"whole"


def write_until_killed(seed, reads):
    cache, chance = DownloadCache(), random.Random(seed)
    for reads.value in count():
        key = str(chance.randrange(30))
        assert cache.get(key, lambda key=key: content_of(key)) == content_of(key)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_writers_leave_whole_entries_within_the_limit(folder, monkeypatch):
    monkeypatch.setenv("HF_DAOD_CACHE_GB", str(LIMIT / 1e9))
    forking = multiprocessing.get_context("fork")
    for turn in range(3):
        reads = [forking.RawValue("i") for _ in range(2)]
        writers = [forking.Process(target=write_until_killed, args=(2 * turn + n, own)) for n, own in enumerate(reads)]
        for writer in writers:
            writer.start()
        while sum(own.value for own in reads) < 40 and all(writer.is_alive() for writer in writers):
            time.sleep(0.005)
        for writer in writers:
            writer.kill()
            writer.join()
        assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] * 2
        assert 0 < sum(path.stat().st_size for path in entries(folder)) <= LIMIT


def test_without_a_cache_the_data_is_still_read(hub, folder, monkeypatch, caplog):
    hub.publish("org/a", {"a.jpg": b"a", "b.jpg": b"b"})
    monkeypatch.setenv("HF_DAOD_CACHE_GB", "0")
    assert list(map(content, opened("hf://datasets/org/a"))) == [b"a", b"b"]
    assert not folder.exists()

    monkeypatch.setenv("HF_DAOD_CACHE_GB", "1")
    folder.touch()
    assert list(map(content, opened("hf://datasets/org/a"))) == [b"a", b"b"]
    assert caplog.text.count("Can't cache downloads") == 1

    monkeypatch.setenv("HF_DAOD_CACHE_GB", "10GB")
    with pytest.raises(UserError, match="HF_DAOD_CACHE_GB is '10GB'"):
        opened("hf://datasets/org/a")
