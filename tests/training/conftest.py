import json
from functools import cache
from types import SimpleNamespace

import pytest

from tests import reference
from tests.data.streams.miniatures import parquet
from tests.loopback_hub import LoopbackHub
from tests.runs import write_backbone
from tests.training import shapes
from tests.training.commands import ON_CPU, Nursery

# The daytime rows of each of the stream's files. A filter leaves them uneven, and one of them empty.
_DAYTIME_ROWS = (9, 0, 2, 1)


@pytest.fixture(scope="session")
def shared_hub():
    with LoopbackHub() as hub:
        yield hub
    assert not hub.strays


@pytest.fixture(scope="session")
def env(shared_hub, tmp_path_factory):
    return shared_hub.env | ON_CPU | {"HF_DAOD_CACHE": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="session")
def nursery(env, tmp_path_factory):
    nursery = Nursery(tmp_path_factory.mktemp("logs"), env)
    yield nursery
    nursery.close()


@pytest.fixture(scope="session")
def stream(shared_hub):
    """The flags that read the daytime images of a dataset on the Hub."""
    files = {}
    for file, daytime in enumerate(_DAYTIME_ROWS):
        rows = [shapes.frame(10 * file + row, "daytime" if row < daytime else "night") for row in range(10)]
        files[f"data/train-{file:05}-of-{len(_DAYTIME_ROWS):05}.parquet"] = parquet(rows, group_rows=10)
    shared_hub.publish("org/bdd100k", files)
    return {"target": "hf://datasets/org/bdd100k", "target_options.filter": "timeofday=daytime"}


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    target = shapes.write_unlabelled(tmp_path_factory.mktemp("data") / "target", shapes=4, empty=7, unreadable=1)
    return {
        "model": reference.DETECTOR,
        "target": target,
        "image_size": 64,
        "batch_size": 4,
        "log_with": "none",
        "report": False,
        "checkpoint_every": 2,
        "workers": 0,
        "seed": 1,
        "schedule.learning_rate": 5e-4,
        "schedule.dropout": 0,
        "teacher.alpha": 0.7,
        "teacher.threshold": 0.4,
    }


@pytest.fixture(scope="session")
def dru(common):
    """With this seed and these empty images, the teacher is updated and waited for, and the student is retrained."""
    return common | {"recipe": "dru", "config": "paper", "steps": 6, "dru.window": 3, "dru.mask_block": 8}


@pytest.fixture(scope="session")
def short(common):
    """`adapt`, and so with the survey and the label-free choice."""
    return common | {"recipe": "adapt", "steps": 4, "batch_size": 2, "teacher.second_opinion": "none"}


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def mrt(common, tmp_path_factory):
    """Two steps of MAE and four of teaching, with the MAE drop, two threshold updates and a retraining among them."""
    return common | {
        "recipe": "mrt",
        # New norms would dwarf the distance that training moves the weights, and the source detector might be chosen.
        "config": "paper",
        "teacher.class_only": True,
        "source": shapes.write_labelled(tmp_path_factory.mktemp("data") / "source", range(7)),
        "stages": "mae+teaching",
        "steps": 6,
        "mae_schedule.epochs": 1,
        "mae_schedule.dropout": 0,
        "schedule.epochs": 3,
        "mae.steps": 1,
        "thresholds.every": 2,
        "retraining.every": 3,
    }


@pytest.fixture(scope="session")
def unbroken(nursery, tmp_path_factory):
    """Runs a command once for all tests, with its steps and moments noted."""

    @cache
    def run(options, processes):
        folder = tmp_path_factory.mktemp("unbroken")
        output = folder / "run"
        hooks = {"watch_steps": {"notes": folder / "steps"}, "moments": {"notes": folder / "moments", "output": output}}
        outcome = nursery.run(json.loads(options) | {"output": output}, processes, **hooks).succeeded()
        return SimpleNamespace(output=output, logs=outcome.logs, notes=folder)

    return lambda options, processes=1: run(json.dumps(options, default=str, sort_keys=True), processes)


@pytest.fixture(scope="session")
def start():
    """The reference detector's tensors, named as in a checkpoint."""
    detector = reference.detector()
    return dict(detector.named_parameters()) | dict(detector.named_buffers())
