"""Stock transformers folders: config, safetensors and processor."""

import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx
from PIL.Image import Resampling
from safetensors import SafetensorError
from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, DeformableDetrImageProcessor
from transformers.utils import cached_file

from hf_daod.core.errors import UserError
from hf_daod.models import runtime
from hf_daod.models.detector import Detector, Execution
from hf_daod.models.preprocessing import Preprocessing
from hf_daod_kernels import Backend


def load_preprocessing(location: str) -> Preprocessing:
    names = ("preprocessor_config.json", "processor_config.json")
    if not any(cached_file(location, name, _raise_exceptions_for_missing_entries=False) for name in names):
        return Preprocessing()
    processor = DeformableDetrImageProcessor.from_pretrained(location)
    size = {key: value for key, value in dict(processor.size).items() if value}
    if not processor.do_resize or len(size) != 2:
        raise UserError(f"The processor of {location} sets no image size. Turn on do_resize, with both sides in size.")
    mean = processor.image_mean if processor.do_normalize else (0.0,) * 3
    deviation = processor.image_std if processor.do_normalize else (1.0,) * 3
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)  # what a white pixel is scaled to
    resample = Resampling.BILINEAR if processor.resample is None else Resampling(processor.resample)
    return Preprocessing(size, tuple(m / unit for m in mean), tuple(d / unit for d in deviation), resample)


def _load_config(location: str) -> Any:
    settings, _ = DeformableDetrConfig.get_config_dict(location)
    if (kind := settings.get("model_type", "typeless")) != "deformable_detr":
        raise UserError(f"--model {location} is a {kind} model. Only deformable_detr is supported.")
    # transformers 4 saved a timm backbone as a name with keywords. Version 5 would ask the Hub what the name is.
    uses_timm = settings.get("use_timm_backbone", True)
    if uses_timm and settings.get("backbone_kwargs") and not settings.get("backbone_config"):
        backbone, keywords = settings.pop("backbone", None) or "resnet50", settings.pop("backbone_kwargs")
        settings["backbone_config"] = {"model_type": "timm_backbone", "backbone": backbone, **keywords}
    return DeformableDetrConfig.from_dict(settings)


def model_folder(location: str | Path) -> str:
    """A run's output folder stands for its model."""
    location = os.path.expanduser(location)
    return str(Path(location, "model")) if Path(location, "model", "config.json").is_file() else location


def load_model(location: str | Path) -> tuple[Any, Preprocessing]:
    """The stock model in a folder or on the Hub, in float32, and its processor's settings."""
    location = model_folder(location)
    is_path = Path(location).exists() or location.count("/") != 1 or location.startswith((".", "/", "~"))
    if is_path and not Path(location, "config.json").is_file():
        raise UserError(
            f"--model {location} is neither a folder with a config.json nor a Hub id of the form ORG/NAME. "
            "For a checkpoint of the papers' released code, run `hf-daod convert` first."
        )
    try:
        config = _load_config(location)
        stock, report = DeformableDetrForObjectDetection.from_pretrained(
            location, config=config, dtype=torch.float32, use_kernels=False, output_loading_info=True
        )
        preprocessing = load_preprocessing(location)
    except (OSError, ValueError, RuntimeError, SafetensorError, HFValidationError, httpx.HTTPError) as error:
        raise UserError(
            f"Could not load --model {location}: {error}\n"
            "Check the path or id. For a private or gated repository, run `hf auth login`."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"--model {location} lacks {len(missing)} of a detector's weights, such as {missing[0]}.")
    if broken := [name for name, tensor in stock.state_dict().items() if not tensor.sum().isfinite()]:
        raise UserError(f"--model {location} has weights that are not finite, such as {broken[0]}. Take another.")
    return stock, preprocessing


def save_model(stock: Any, preprocessing: Preprocessing, folder: Path) -> None:
    """Write a folder that stock `from_pretrained` and `pipeline` open, and that preprocesses as evaluation does."""
    stock.config.name_or_path = ""  # a local path must not travel with the model
    stock.config.backbone_config.name_or_path = ""
    stock.save_pretrained(folder)
    DeformableDetrImageProcessor(
        size=dict(preprocessing.size),
        image_mean=list(preprocessing.mean),
        image_std=list(preprocessing.deviation),
        resample=preprocessing.resample,
    ).save_pretrained(folder)


def load_for_inference(
    location: str | Path, attention: Backend = "auto", device: str = "auto"
) -> tuple[Detector, Preprocessing]:
    """A detector in evaluation mode."""
    place = runtime.choose_device(device)
    if place.index is not None:
        torch.accelerator.set_device_index(place)  # kernels launch on the current device
    runtime.prepare(place, attention)
    stock, preprocessing = load_model(location)
    return Detector(stock, execution=Execution(attention)).to(place).requires_grad_(False).eval(), preprocessing
