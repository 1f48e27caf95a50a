"""Adapt an object detector to a new domain from unlabelled images."""

import random
from importlib import import_module
from typing import Any

# Imported on first use, since torch and transformers take seconds.
_HOMES = {
    "adapt": "hf_daod.recipe.entry",
    "convert": "hf_daod.commands.convert",
    "evaluate": "hf_daod.commands.evaluate",
    "export": "hf_daod.commands.export",
    "inspect": "hf_daod.commands.inspect",
    "predict": "hf_daod.commands.predict",
    "Prediction": "hf_daod.inference.objects",
    "Predictor": "hf_daod.inference.loaded_predictor",
    "push": "hf_daod.commands.push",
    "suggest": "hf_daod.commands.suggest",
    "use_fast_attention": "hf_daod_kernels",
    "UserError": "hf_daod.core.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hf_daod' has no attribute {name!r}")
    state = random.getstate()  # rich draws a number as it is imported, and the caller may have set a seed
    try:
        globals()[name] = getattr(import_module(_HOMES[name]), name)  # so that this runs once
    finally:
        random.setstate(state)
    return globals()[name]
