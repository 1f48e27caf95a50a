"""A transformers model or pipeline that the caller has loaded. Running it our way changes it, so we take a copy."""

import copy
from typing import Any

import transformers

from hf_daod.core.errors import UserError
from hf_daod.models.adapters import merge_adapters, without_wrapper
from hf_daod.models.predict_only.zero_shot import ZERO_SHOT


def stock_of(model: Any) -> Any:
    """The detector itself, also of a pipeline or inside a wrapper."""
    stock = model.model if isinstance(model, transformers.Pipeline) else model
    stock = without_wrapper(getattr(stock, "_orig_mod", stock))  # that of torch.compile
    if not any(kind.__name__.endswith("ForObjectDetection") for kind in type(stock).__mro__):
        raise UserError(
            f"The model can't be of the type {type(model).__name__}. Give a folder, a Hub id, an hf_daod.Predictor, "
            "or an object detector of transformers or its pipeline."
        )
    return stock


def own_copy(stock: Any) -> Any:
    """In float32 and in evaluation mode."""
    return merge_adapters(copy.deepcopy(stock).float()).eval().requires_grad_(False)


def processor_of(model: Any, given: Any) -> Any:
    """A copy of the given processor or of a pipeline's, with a tokenizer for a zero-shot model. None without either."""
    config = stock_of(model).config
    given = getattr(model, "processor", None) if given is None else given
    images = getattr(model, "image_processor", None) if given is None else getattr(given, "image_processor", given)
    if images is None:
        return None
    if not isinstance(images, transformers.BaseImageProcessor):
        raise UserError(f"The processor can't be of the type {type(images).__name__}. Give the model's own.")
    if config.model_type not in ZERO_SHOT:
        return copy.deepcopy(images)
    if (tokenizer := getattr(given, "tokenizer", getattr(model, "tokenizer", None))) is None:
        raise UserError("A zero-shot detector needs its tokenizer too. Give the processor that AutoProcessor loads.")
    return transformers.PROCESSOR_MAPPING[type(config)](*copy.deepcopy((images, tokenizer)))
