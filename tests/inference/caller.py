"""A program that predicts and evaluates, and then checks its own settings: python -m ... MODEL DATA"""

import gc
import logging
import os
import random
import resource
import signal
import sys
import warnings
from pathlib import Path

import huggingface_hub.utils
import numpy as np
import torch
import transformers

import hf_daod
from hf_daod.models.fast.workspace import Workspace

LARGE = 64 << 20  # bytes; glibc maps this afresh, whatever it has seen before


def settings():
    loggers = map(logging.getLogger, ("", "hf_daod", "transformers", "huggingface_hub"))
    return {
        "loggers": [(each.level, list(each.handlers), each.propagate) for each in loggers],
        "bars": (transformers.logging.is_progress_bar_enabled(), huggingface_hub.utils.are_progress_bars_disabled()),
        "hook": transformers.logging.set_tqdm_hook(None),
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "signals": list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))),
    }


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def kept_of_a_large_tensor():
    before = resident()
    torch.ones(LARGE, dtype=torch.uint8)
    return resident() - before


def faults_of_a_pass(workspace):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with workspace.lent():
        torch.ones(LARGE, dtype=torch.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def main(model, data):
    # What libraries do as they are imported is theirs.
    _ = hf_daod.Predictor, transformers.DeformableDetrForObjectDetection, transformers.TimmBackbone
    import numba  # noqa: F401

    before = settings()
    predictor = hf_daod.Predictor(model)
    predictor(np.zeros((96, 128, 3), np.uint8))
    hf_daod.predict(predictor, next(Path(data).rglob("*.png")))
    hf_daod.evaluate(data, predictor)
    for name, value in settings().items():
        assert value == before[name], name
    assert kept_of_a_large_tensor() < LARGE / 4

    workspace = Workspace(800 * 1333)
    # Aligning a tensor leaves a scrap that splits the gap, until glibc's cache of seven scraps is full.
    faults = [faults_of_a_pass(workspace) for _ in range(20)]
    assert max(faults[-3:]) < 0.01 * LARGE / resource.getpagesize(), faults
    assert kept_of_a_large_tensor() < LARGE / 4
    held = resident()
    del workspace
    assert resident() < held - LARGE / 2


if __name__ == "__main__":
    gc.disable()  # for quicker imports
    main(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)  # tearing the modules down would take a second
