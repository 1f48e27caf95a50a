"""Stock transformers folders: config, safetensors and processor."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx
from PIL.Image import Resampling
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoModelForObjectDetection, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
from transformers.utils import cached_file

from hf_daod.core.errors import UserError
from hf_daod.core.records import PLACEHOLDER
from hf_daod.models import runtime
from hf_daod.models.detector import Detector, Execution
from hf_daod.models.families.catalog import FAMILIES, as_detector, family_of
from hf_daod.models.in_memory import own_copy, processor_of, stock_of
from hf_daod.models.parts.class_heads import class_names
from hf_daod.models.predict_only.stock_detector import StockDetector, title_of
from hf_daod.models.predict_only.zero_shot import ZERO_SHOT
from hf_daod.models.preprocessing import Preprocessing
from hf_daod_kernels import Backend
from hf_daod_kernels.integration import attention_blocks, use_fast_attention

_WITHOUT_ANTIALIASING = "RfDetrImageProcessor"
_NO_REMOTE_CODE = {"trust_remote_code": False}
_TEXT_FINDERS = "pp_ocr"  # transformers lists these types as detectors, but they give a map of where text is


def model_folder(location: str | Path) -> str:
    """A run's output folder stands for its model."""
    location = os.path.expanduser(location)
    return str(Path(location, "model")) if Path(location, "model", "config.json").is_file() else location


@contextmanager
def explaining_failure(location: str, flag: str = "--model") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError, HFValidationError, httpx.HTTPError) as error:
        raise UserError(
            f"Could not load {flag} {location}: {error}\n"
            "Check the path or id. For a private or gated repository, run `hf auth login`."
        ) from error


def read_settings(location: str | Path, flag: str = "--model") -> dict[str, Any]:
    """The content of a model's config.json."""
    location = model_folder(location)
    is_path = Path(location).exists() or location.count("/") != 1 or location.startswith((".", "/", "~"))
    if Path(location).suffix.lower() in (".pt", ".pth") and not Path(location).is_dir():
        raise UserError(
            f"{flag} {location} is a PyTorch checkpoint, not a transformers model. An Ultralytics model can't be "
            "loaded, but it can teach: let it write its predictions on the target images with `yolo predict "
            "save_txt=True save_conf=True`, and give that folder as --pseudo_labels. "
            "For a checkpoint of the papers' released code, run `hf-daod convert` first."
        )
    if is_path and not Path(location, "config.json").is_file():
        raise UserError(
            f"{flag} {location} is neither a folder with a config.json nor a Hub id of the form ORG/NAME. "
            "For a checkpoint of the papers' released code, run `hf-daod convert` first."
        )
    with explaining_failure(location, flag):
        return PreTrainedConfig.get_config_dict(location)[0]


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
    size = {key: value for key, value in dict(processor.size).items() if value}
    if not processor.do_resize or len(size) != 2:
        raise UserError(f"The processor of {location} sets no image size. Turn on do_resize, with both sides in size.")
    mean = processor.image_mean if processor.do_normalize else (0.0,) * 3
    deviation = processor.image_std if processor.do_normalize else (1.0,) * 3
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)  # what a white pixel is scaled to
    return Preprocessing(
        size,
        tuple(m / unit for m in mean),
        tuple(d / unit for d in deviation),
        Resampling.BILINEAR if processor.resample is None else Resampling(processor.resample),
        type(processor).__name__ != _WITHOUT_ANTIALIASING,
        (processor.pad_size["height"], processor.pad_size["width"])
        if processor.do_pad and processor.pad_size
        else None,
    )


def _family_processor(location: str, family: type[Detector]) -> Any:
    """A model without a processor gets its family's defaults."""
    kind = getattr(transformers, family.processor)
    names = ("preprocessor_config.json", "processor_config.json")
    has_own = any(cached_file(location, name, _raise_exceptions_for_missing_entries=False) for name in names)
    return kind.from_pretrained(location) if has_own else kind()


def load_preprocessing(location: str) -> Preprocessing:
    return preprocessing_of(_family_processor(location, family_at(location)), location)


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
    with runtime.quiet_transformers():  # it would list each spare weight, as published checkpoints have
        stock, report = kind.from_pretrained(location, config=config, output_loading_info=True, **options)
    if missing := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"{flag} {location} lacks {len(missing)} of the weights that its config.json describes, "
            f"such as {missing[0]}."
        )
    if broken := [name for name, tensor in stock.state_dict().items() if not tensor.sum().isfinite()]:
        raise UserError(f"{flag} {location} has weights that are not finite, such as {broken[0]}. Take another.")
    return stock


def load_model(location: str | Path) -> tuple[Any, Preprocessing]:
    """The stock model in a folder or on the Hub, in float32, and its processor's settings."""
    location = model_folder(location)
    stock = _load_stock(location, _trainable_type(location), "--model")
    with explaining_failure(location):
        return stock, load_preprocessing(location)


def load_detector(
    location: str | Path, dropout: float = 0.0, from_scratch: bool = False, execution: Execution = Execution()
) -> tuple[Detector, Preprocessing]:
    """On the host, in evaluation mode."""
    stock, preprocessing = load_model(location)
    detector = as_detector(stock, dropout, from_scratch, execution)
    detector.prepare_for(preprocessing)
    return detector.eval(), preprocessing


def save_model(stock: Any, preprocessing: Preprocessing, folder: Path) -> None:
    """Write a folder that stock `from_pretrained` and `pipeline` open, and that preprocesses as evaluation does."""
    stock.config.name_or_path = ""  # a local path must not travel with the model
    stock.config.backbone_config.name_or_path = ""
    stock.save_pretrained(folder)
    settings: dict[str, Any] = {"size": dict(preprocessing.size), "resample": preprocessing.resample}
    settings["do_normalize"] = (preprocessing.mean, preprocessing.deviation) != ((0,) * 3, (1,) * 3)
    if settings["do_normalize"]:
        settings |= {"image_mean": list(preprocessing.mean), "image_std": list(preprocessing.deviation)}
    if preprocessing.pad_size:
        settings |= {"do_pad": True, "pad_size": dict(zip(("height", "width"), preprocessing.pad_size, strict=True))}
    getattr(transformers, family_of(stock.config.model_type).processor)(**settings).save_pretrained(folder)


def _model_type(model: Any, flag: str) -> str:
    return _detector_settings(model, flag)["model_type"] if _is_location(model) else stock_of(model).config.model_type


def _is_location(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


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
        return loader.from_pretrained(location, **_NO_REMOTE_CODE)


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
    given = None if _is_location(model) else stock_of(model)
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
    return detector, preprocessing
