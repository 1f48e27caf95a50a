"""peft's adapters, such as LoRA. They are merged into the weights, which our own passes read directly."""

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_daod.core.errors import UserError
from hf_daod.models.locations import ADAPTER_CONFIG, CONFIG, file_in

_MERGE_BY_HAND = (
    "Build the model as for its training, load the adapter with peft's PeftModel.from_pretrained, and save "
    "merge_and_unload() and the processor with save_pretrained."
)


def base_of(location: str, flag: str) -> str | None:
    """Where the weights lie that a location's adapter changes. None if it has no adapter."""
    if (settings := file_in(location, ADAPTER_CONFIG)) is None:
        return None
    if find_spec("peft") is None:
        raise UserError(f"{flag} {location} has an adapter ({ADAPTER_CONFIG}), which needs: pip install peft")
    names = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    if any(file_in(location, name) for name in names):
        return location
    if not (base := json.loads(Path(settings).read_bytes()).get("base_model_name_or_path")):
        raise UserError(f"{flag} {location} is an adapter that doesn't name its base model. {_MERGE_BY_HAND}")
    return base


def without_embeddings() -> AbstractContextManager[Any]:
    """peft asks a model with shared heads for its word embeddings, and a detector's answer is an error."""
    return mock.patch.object(PreTrainedModel, "get_input_embeddings", lambda _: nn.Identity())


def load_onto(stock: Any, location: str, report: Mapping[str, Any]) -> dict[str, Any]:
    """`report` is transformers' account of loading the base. Gives that of both: an adapter may bring new heads."""
    own = stock.load_adapter(location, ignore_mismatched_sizes=True)
    brought = [name for settings in stock.peft_config.values() for name in settings.modules_to_save or ()]
    lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    missing = {name for name in lacking if not any(part in name for part in brought)} | own.missing_keys
    return {"missing_keys": missing, "unexpected_keys": own.unexpected_keys, "mismatched_keys": own.mismatched_keys}


def require_whole(report: Mapping[str, Any], location: str, flag: str) -> None:
    """`report` is transformers' account of loading an adapter."""
    if report["mismatched_keys"]:
        raise UserError(
            f"The adapter {flag} {location} was trained with other classes or sizes than its base model has. Save the "
            f"trained model's {CONFIG} beside it, with model.config.save_pretrained(FOLDER)."
        )
    if unused := sorted({*report["unexpected_keys"], *report["missing_keys"]}):
        raise UserError(
            f"The adapter {flag} {location} doesn't fit its base model, as at {unused[0]}. {_MERGE_BY_HAND}"
        )


def without_wrapper(model: Any) -> Any:
    """The model inside a `PeftModel`, with its adapters."""
    peft = sys.modules.get("peft")  # whoever holds one has imported it
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def _merge(layer: Any, changed: set[Tensor]) -> None:
    """`changed` has the weights that other layers' adapters have changed."""
    before = {weight: weight.clone() for weight in layer.get_base_layer().parameters()}
    layer.merge()
    own = {weight for weight, old in before.items() if not weight.equal(old)}
    if own & changed:
        raise UserError(
            "The model's adapter changes heads that share their weights, each in its own way, so it can't be merged. "
            'Train it with exclude_modules=r".*(class|bbox)_(embed|predictor).*" in its LoraConfig.'
        )
    changed |= own


def merge_adapters(stock: Any) -> Any:
    """In place. Only the active ones count, as in the model's own forward pass."""
    if not getattr(stock, "peft_config", None):
        return stock
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    plain: dict[Any, Any] = {}  # layers that are shared stay so
    changed: set[Tensor] = set()
    for parent in list(stock.modules()):
        for name, layer in list(parent._modules.items()):
            if layer not in plain and isinstance(layer, BaseTunerLayer):
                if not (layer.merged or layer.disable_adapters):
                    _merge(layer, changed)
                plain[layer] = layer.get_base_layer()
            elif layer not in plain and isinstance(layer, AuxiliaryTrainingWrapper):
                is_used = not layer.disable_adapters
                plain[layer] = (
                    layer.unload_and_optionally_merge_module(True, False, None) if is_used else layer.original_module
                )
            setattr(parent, name, plain.get(layer, layer))
    del stock.peft_config
    stock._hf_peft_config_loaded = False
    return stock
