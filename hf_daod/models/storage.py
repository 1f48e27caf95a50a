"""Stock transformers folders: config, safetensors and processor."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Resampling
from transformers import CONFIG_MAPPING, AutoModelForObjectDetection, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from hf_daod.core.errors import UserError
from hf_daod.core.records import PLACEHOLDER
from hf_daod.models import adapters, runtime
from hf_daod.models.detector import Detector, Execution
from hf_daod.models.families.catalog import FAMILIES, as_detector, family_of
from hf_daod.models.in_memory import own_copy, processor_of, stock_of
from hf_daod.models.locations import (
    CONFIG,
    explaining_failure,
    file_in,
    is_location,
    model_folder,
    processor_folder,
    require_model,
)
from hf_daod.models.parts.class_heads import class_names
from hf_daod.models.predict_only.stock_detector import StockDetector, title_of
from hf_daod.models.predict_only.zero_shot import ZERO_SHOT
from hf_daod.models.preprocessing import PAPER_SIZE, Preprocessing
from hf_daod_kernels import Backend
from hf_daod_kernels.integration import attention_blocks, use_fast_attention

_WITHOUT_ANTIALIASING = "RfDetrImageProcessor"
_NO_REMOTE_CODE = {"trust_remote_code": False}
_WRAPPERS = {r"^(?:_orig_mod\.|module\.)+": ""}  # what torch.compile and DDP put before the names of weights
_TILE = "detection_tile"  # in config.json
_TEXT_FINDERS = "pp_ocr"  # transformers lists these types as detectors, but they give a map of where text is


def read_settings(location: str | Path, flag: str = "--model") -> dict[str, Any]:
    """The content of a model's config.json. An adapter without one has its base model's."""
    require_model(location := model_folder(location), flag)
    with explaining_failure(location, flag):
        base = None if file_in(location, CONFIG) else adapters.base_of(location, flag)
        return PreTrainedConfig.get_config_dict(location)[0] if base is None else read_settings(base, flag)


def _detector_settings(location: str | Path, flag: str = "--model") -> dict[str, Any]:
    settings = read_settings(location, flag)
    kind = str(settings.get("model_type") or "")
    if kind not in {*MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES, *ZERO_SHOT} or kind.startswith(_TEXT_FINDERS):
        what = f"the model_type {kind}" if kind else "no model_type"
        raise UserError(
            f"{flag} {location} is no object detector that hf_daod can run with transformers "
            f"{transformers.__version__}: its config.json has {what}. Take one such as facebook/detr-resnet-50."
        )
    return settings


def _trainable_type(location: str | Path) -> str:
    if (kind := _detector_settings(location)["model_type"]) not in FAMILIES:
        raise UserError(
            f"--model {location} is a {title_of(kind)} model, which can only predict, be evaluated or be a --labeller. "
            f"These can be trained and exported: {', '.join(FAMILIES)}."
        )
    return kind


def family_at(location: str | Path) -> type[Detector]:
    return family_of(_trainable_type(location))


def preprocessing_of(processor: Any, location: str) -> Preprocessing:
    size = {key: value for key, value in dict(processor.size or {}).items() if value}
    if processor.do_resize and len(size) != 2:
        raise UserError(f"The processor of {location} sets no image size. Give both sides in its size.")
    mean = processor.image_mean if processor.do_normalize else (0.0,) * 3
    deviation = processor.image_std if processor.do_normalize else (1.0,) * 3
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)  # what a white pixel is scaled to
    return Preprocessing(
        size if len(size) == 2 else PAPER_SIZE,
        tuple(m / unit for m in mean),
        tuple(d / unit for d in deviation),
        Resampling.BILINEAR if processor.resample is None else Resampling(processor.resample),
        type(processor).__name__ != _WITHOUT_ANTIALIASING,
        (processor.pad_size["height"], processor.pad_size["width"])
        if processor.do_pad and processor.pad_size
        else None,
        bool(processor.do_resize),
    )


def _family_processor(location: str, family: type[Detector], is_needed: bool = True) -> Any:
    """Where the user has given the image size, the family's defaults can stand in for the rest."""
    kind = getattr(transformers, family.processor)
    if (folder := processor_folder(location)) is None and is_needed:
        raise UserError(
            f"{location} has no preprocessor_config.json, so the image size that it was trained at is unknown. Save "
            "there the processor that it was trained with, or a new one with that size:\n"
            f'python -c "import sys, transformers; transformers.{family.processor}(size={dict(kind().size)})'
            '.save_pretrained(sys.argv[1])" FOLDER\nA recipe also takes the size as --image_size.'
        )
    return kind() if folder is None else kind.from_pretrained(folder)


def load_preprocessing(location: str, needs_processor: bool = True) -> Preprocessing:
    processor = _family_processor(location, family_at(location), needs_processor)
    return replace(preprocessing_of(processor, location), tile=recorded_tile(location))


def recorded_tile(location: str | Path) -> int | None:
    return read_settings(location).get(_TILE)


def _config(settings: dict[str, Any]) -> Any:
    # transformers 4 saved a timm backbone as a name, with keywords or none. Version 5 would ask the Hub what it is.
    uses_timm = settings.get("use_timm_backbone", True) and not settings.get("backbone_config")
    if uses_timm and settings.get("backbone_kwargs"):
        backbone, keywords = settings.pop("backbone", None) or "resnet50", settings.pop("backbone_kwargs")
        settings["backbone_config"] = {"model_type": "timm_backbone", "backbone": backbone, **keywords}
    return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)


def load_weights(kind: Any, location: str, config: Any, flag: str = "--model") -> Any:
    """A stock model in float32, whole and finite. `kind` is one of transformers' automatic classes."""
    options = {"dtype": torch.float32, "use_kernels": False, "ignore_mismatched_sizes": True, **_NO_REMOTE_CODE}
    base = adapters.base_of(location, flag)
    # It would list each spare weight, as published checkpoints have.
    with runtime.quiet_transformers(), adapters.without_embeddings() if base else nullcontext():
        stock, report = kind.from_pretrained(
            base or location, config=config, output_loading_info=True, key_mapping=_WRAPPERS, **options
        )
        if base and base != location:  # beside its base, transformers has loaded it already
            report = adapters.load_onto(stock, location, report)
    # Saving would undo each renaming.
    renamings = getattr(stock, "_weight_conversions", None) or []
    renamings[:] = [own for own in renamings if _WRAPPERS.keys().isdisjoint(own.source_patterns)]
    if base:
        adapters.require_whole(report, location, flag)
        adapters.merge_adapters(stock)
    if missing := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"{flag} {location} lacks {len(missing)} of the weights that its config.json describes, "
            f"such as {missing[0]}."
        )
    if broken := [name for name, tensor in stock.state_dict().items() if not tensor.sum().isfinite()]:
        raise UserError(f"{flag} {location} has weights that are not finite, such as {broken[0]}. Take another.")
    return stock


def load_model(location: str | Path, needs_processor: bool = True) -> tuple[Any, Preprocessing]:
    """The stock model in a folder or on the Hub, in float32, and its processor's settings."""
    location = model_folder(location)
    stock = _load_stock(location, _trainable_type(location), "--model")
    with explaining_failure(location):
        return stock, load_preprocessing(location, needs_processor)


def load_detector(
    location: str | Path,
    dropout: float = 0.0,
    from_scratch: bool = False,
    execution: Execution = Execution(),
    needs_processor: bool = True,
) -> tuple[Detector, Preprocessing]:
    """On the host, in evaluation mode."""
    stock, preprocessing = load_model(location, needs_processor)
    detector = as_detector(stock, dropout, from_scratch, execution)
    detector.prepare_for(preprocessing)
    return detector.eval(), preprocessing


def save_model(stock: Any, preprocessing: Preprocessing, folder: Path) -> None:
    """Write a folder that stock `from_pretrained` and `pipeline` open, and that preprocesses as evaluation does."""
    stock.config.name_or_path = ""  # a local path must not travel with the model
    stock.config.backbone_config.name_or_path = ""
    if preprocessing.tile != getattr(stock.config, _TILE, None):
        setattr(stock.config, _TILE, preprocessing.tile)
    stock.save_pretrained(folder)
    settings: dict[str, Any] = {"size": dict(preprocessing.size), "resample": preprocessing.resample}
    settings["do_resize"] = preprocessing.resizes
    settings["do_normalize"] = (preprocessing.mean, preprocessing.deviation) != ((0,) * 3, (1,) * 3)
    if settings["do_normalize"]:
        settings |= {"image_mean": list(preprocessing.mean), "image_std": list(preprocessing.deviation)}
    if preprocessing.pad_size:
        settings |= {"do_pad": True, "pad_size": dict(zip(("height", "width"), preprocessing.pad_size, strict=True))}
    getattr(transformers, family_of(stock.config.model_type).processor)(**settings).save_pretrained(folder)


def _model_type(model: Any, flag: str) -> str:
    return _detector_settings(model, flag)["model_type"] if is_location(model) else stock_of(model).config.model_type


def is_zero_shot(model: Any) -> bool:
    """Of a model as `load_for_inference` takes it."""
    return _model_type(model, "--model") in ZERO_SHOT


def _load_stock(location: str, kind: str, flag: str) -> Any:
    with explaining_failure(location, flag):
        if kind in ZERO_SHOT:
            return load_weights(transformers.AutoModelForZeroShotObjectDetection, location, None, flag)
        return load_weights(AutoModelForObjectDetection, location, _config(read_settings(location, flag)), flag)


def _load_processor(location: str, kind: str, flag: str) -> Any:
    if not location:
        raise UserError("This model wasn't loaded from a folder or the Hub. Give hf_daod.Predictor(model, processor).")
    with explaining_failure(location, flag):
        if kind in FAMILIES:
            return _family_processor(location, family_of(kind))
        loader: Any = transformers.AutoProcessor if kind in ZERO_SHOT else transformers.AutoImageProcessor
        return loader.from_pretrained(processor_folder(location) or location, **_NO_REMOTE_CODE)


def _for_inference(
    stock: Any, processor: Any, prompts: Sequence[str], attention: Backend, name: str
) -> tuple[Detector | StockDetector, Preprocessing]:
    if (kind := stock.config.model_type) in FAMILIES:
        detector = as_detector(stock, execution=Execution(attention))
        detector.prepare_for(preprocessing := preprocessing_of(processor, name))
        return detector.eval().requires_grad_(False), preprocessing
    classes = prompts if kind in ZERO_SHOT else class_names(stock.config)
    other = ZERO_SHOT.get(kind, StockDetector)(stock, processor, classes)
    if attention_blocks(stock):
        use_fast_attention(stock, attention)
    return other, other.preprocessing


def load_for_inference(
    model: Any,
    attention: Backend = "auto",
    device: str = "auto",
    classes: Sequence[str] | None = None,
    flag: str = "--model",
    processor: Any = None,
) -> tuple[Detector | StockDetector, Preprocessing]:
    """Any transformers detector, in evaluation mode. The process's settings and random state stay as they are.

    `model` is a location, or a loaded model or pipeline, which is copied. `processor` is a loaded model's. `classes`
    prompt a zero-shot detector; the others keep their own.
    """
    given = None if is_location(model) else stock_of(model)
    if given is None and processor is not None:
        raise UserError("A processor goes with a loaded model. A folder or Hub id has its own.")
    place = runtime.choose_device(str(given.device) if given is not None and device == "auto" else device)
    location = model_folder(model) if given is None else given.name_or_path
    name, prompts = location or type(given).__name__, [each for each in classes or () if each != PLACEHOLDER]
    if (kind := _model_type(model, flag)) in ZERO_SHOT and not prompts:
        raise UserError(
            f"{flag} {name} is a zero-shot detector ({title_of(kind)}), so it has no classes of its own. "
            "Name what it should find, as in --classes '[car, traffic light]'."
        )
    with runtime.plain_inference(place), torch.random.fork_rng(devices=[]):
        if given is None:
            stock = _load_stock(location, kind, flag)
        else:
            stock, processor = own_copy(given), processor_of(model, processor)
        attention = runtime.checked_backend(place, attention, is_needed=bool(attention_blocks(stock)))
        processor = _load_processor(location, kind, flag) if processor is None else processor
        detector, preprocessing = _for_inference(stock, processor, prompts, attention, name)
        (detector if isinstance(detector, Detector) else stock).to(place)
    return detector, replace(preprocessing, tile=getattr(stock.config, _TILE, None))
