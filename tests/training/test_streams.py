"""DRU on a dataset that is streamed from the Hub."""

import math
import shutil
import time
from pathlib import Path

import pytest

from tests.training.commands import wait_until
from tests.training.results import assert_identical, has_trained, json_lines, steps


@pytest.fixture
def faults(shared_hub, env):
    shutil.rmtree(Path(env["HF_DAOD_CACHE"], "downloads"))  # which the clean run has filled
    yield [shared_hub.fail(kind, times=math.inf, every=n) for kind, n in (("drop", 7), ("429", 5), ("cut", 6))]
    shared_hub.heal()


@pytest.fixture
def clean(unbroken, short, stream):
    return unbroken(short | stream).output


def test_dru_trains_on_daytime_images_through_a_bad_connection(nursery, short, stream, clean, faults, tmp_path):
    run, started = tmp_path / "run", time.monotonic()

    def report(_):
        wait_until(lambda: has_trained(run, 1))
        print(f"First step after {time.monotonic() - started:.1f} s, without the imports.")

    options = short | stream | {"output": run, "workers": 2}
    nursery.run(options, meanwhile=report, watch_images={"notes": tmp_path / "opened"}).succeeded()
    assert all(fault.fired for fault in faults)
    assert_identical(run, clean)
    assert any(row["pseudo_labels/per_image"] for row in steps(run))
    opened = json_lines(tmp_path / "opened.0")
    assert len(opened) >= 8 and all("daytime" in name for name in opened)
