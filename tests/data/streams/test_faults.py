import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hf_daod.core.errors import UserError
from hf_daod.data.images.decoding import UnreadableImage, decode
from tests.data.streams.miniatures import bdd100k_files, frames
from tests.data.streams.reading import LAYOUTS, content, opened, taken
from tests.loopback_hub import READ_TOKEN, publish_bdd100k


@pytest.fixture
def waits(hub, monkeypatch):
    """The seconds of each back-off under the default settings, which pass at once."""
    waits = []
    monkeypatch.delenv("HF_DAOD_RETRY_SECONDS")
    monkeypatch.setenv("HF_DAOD_CACHE_GB", "0")
    monkeypatch.setattr("hf_daod.data.streams.storage.hub.time", SimpleNamespace(sleep=waits.append))
    yield waits
    monkeypatch.undo()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_faults_from_the_first_request_on_change_nothing(hub, waits, layout):
    address = publish_bdd100k(hub, images=12, layout=layout)
    clean = taken(opened(address, filter="timeofday=daytime").endless(0), 12)
    faults = [
        hub.fail(kind, times=math.inf, every=every) for kind, every in [("drop", 5), ("429", 4), ("cut", 3), ("503", 2)]
    ]
    assert taken(opened(address, filter="timeofday=daytime").endless(0), 12) == clean
    assert all(fault.fired for fault in faults)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["drop", "429", "503"])
def test_a_long_outage_is_outlasted_and_an_endless_one_ends_the_run(hub, waits, layout, kind):
    dataset = opened(publish_bdd100k(hub, images=6, layout=layout), labels=False)
    fault = hub.fail(kind, times=12)
    assert len([decode(record) for record in dataset]) == 6
    assert fault.fired == 12

    waits.clear()
    hub.fail(kind, times=math.inf)
    with pytest.raises(UserError, match=r"org/bdd100k from the Hub kept failing.*same command") as error:
        decode(next(dataset.endless(0))[0])
    assert not isinstance(error.value, UnreadableImage)
    assert sum(waits) == pytest.approx(420)


@pytest.mark.parametrize("headers", [{"Retry-After": "300"}, {"RateLimit": '"resolvers";r=0;t=300'}])
def test_the_servers_wait_is_kept_within_the_limit(hub, waits, headers):
    hub.fail("429", times=math.inf, headers=headers)
    with pytest.raises(UserError, match="hf auth login"):
        opened("hf://datasets/org/any")
    assert waits == [300, 120]


def test_threads_fetch_from_one_zip_through_faults(hub, waits):
    records = list(opened(publish_bdd100k(hub, images=40, layout="zip", files=1), labels=False))
    fault = hub.fail("cut", times=10, every=3)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(content, records)) == [frame.content for frame in frames(40)]
    assert fault.fired == 10


@pytest.mark.parametrize(
    ("address", "token", "options", "message"),
    [
        ("hf://datasets/org/missing", None, {}, "no dataset org/missing.*Check the name"),
        ("hf://datasets/tester/private", None, {}, "tester/private.*hf auth login"),
        ("hf://datasets/org/gated", None, {}, "org/gated is gated. Ask for access"),
        ("hf://datasets/org/gated", READ_TOKEN, {}, "org/gated is gated. Ask for access"),
        ("hf://datasets/tester/private", "hf_expired", {}, "refused your token for tester/private"),
        ("hf://datasets/tester/private", READ_TOKEN, {"revision": "v9"}, "tester/private has no such revision.*v9"),
        ("hf://datasets/org/a/b.parquet", None, {}, "hf://datasets/ORG/NAME"),
        ("hf://org/a", None, {}, "hf://datasets/ORG/NAME"),
    ],
)
def test_a_repository_out_of_reach_is_named_at_once(hub, waits, address, token, options, message):
    hub.publish("tester/private", {"a.jpg": b"x"}, private=True)
    hub.publish("org/gated", {"a.jpg": b"x"}, gated=True)
    with hub.in_process(token), pytest.raises(UserError, match=message):
        opened(address, **options)
    assert not waits


def test_offline_mode_is_named(hub, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        opened("hf://datasets/org/any")


def test_another_process_streams_a_private_set_and_exits_in_mid_stream(hub):
    hub.publish("tester/private", bdd100k_files(24), private=True)
    hub.fail("429", times=2, path="/resolve/")
    script = """
import sys
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.opening import handles, open_stream
assert handles(sys.argv[1]) and not {"datasets", "pyarrow", "huggingface_hub"} & set(sys.modules)
stream = open_stream(sys.argv[1], DataOptions(), purpose="train", labels=True).endless(7)
print(*(next(stream)[0].name for _ in range(9)))
assert "torch" not in sys.modules
"""
    address = "hf://datasets/tester/private"
    child = subprocess.run([sys.executable, "-c", script, address], env=hub.env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert child.stdout.split() == [record[0] for record, _ in taken(opened(address).endless(7), 9)]
