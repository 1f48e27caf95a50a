import logging
import os

import pytest
import torch
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["HF_DAOD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _whole_log(caplog):
    caplog.set_level(logging.INFO, "hf_daod")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The reference's labelled source images as a YOLO folder, under a name that needs quoting."""
    from tests import reference  # which takes seconds, and the readers' tests don't need

    root = tmp_path_factory.mktemp("data") / "formes géométriques [1]"
    for kind in ("images", "labels"):
        (root / kind).mkdir(parents=True)
    inputs = reference.inputs()
    for step, images in enumerate(inputs["source.images"]):
        for i, pixels in enumerate(images):
            # Sizes that the processor has to change, and not all alike.
            Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((171 + 9 * i, 130)).save(
                root / f"images/{step}{i}.png"
            )
            rows = zip(
                inputs[f"source.{step}.{i}.labels"].tolist(), inputs[f"source.{step}.{i}.boxes"].tolist(), strict=True
            )
            (root / f"labels/{step}{i}.txt").write_text("".join(f"{c} {' '.join(map(str, box))}\n" for c, box in rows))
    (root / "classes.txt").write_text("Rectangle\nEllipse\nTriangle\n")
    return root


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see the GPU, and run those marked gpu")


def pytest_configure(config):
    """Most tests compare with a CPU's values, some bit for bit. CUDA reads the variable at its first use."""
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA device, and torch sees none.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("gpu"):
        pytest.skip("needs a CUDA device and --gpu")
