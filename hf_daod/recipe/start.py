"""The detector that a run starts from."""

import logging
import textwrap
from dataclasses import dataclass, replace

import torch

from hf_daod.core.errors import UserError, require
from hf_daod.data.classes import class_key
from hf_daod.models.creation import PAPER_BACKBONE, DetectorConfig, new_model, replace_classes
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.models.storage import load_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DetectorOptions:
    model: str | None = None
    """The detector to start from: a folder or a Hub id."""
    backbone: str | None = None
    """For a new detector, its timm backbone. By default the papers' resnet50.tv_in1k."""
    detector: DetectorConfig = DetectorConfig()
    image_size: int | None = None
    """The short side that images are resized to. By default the model's own, and 800 for a new one."""
    max_image_size: int | None = None
    """The limit on the long side. By default five thirds of --image_size."""

    def __post_init__(self) -> None:
        require(self.image_size is None or self.image_size > 0, "image_size", "positive")
        if self.max_image_size is not None:
            require(self.image_size is not None, "max_image_size", "given with --image_size")
            require(self.max_image_size >= (self.image_size or 0), "max_image_size", "at least --image_size")
        if self.model is not None and (self.backbone is not None or self.detector != DetectorConfig()):
            raise UserError("--backbone and --detector describe a new detector. Leave them out, or leave out --model.")


def first_detector(options: DetectorOptions, classes: tuple[str, ...], seed: int) -> tuple[Detector, Preprocessing]:
    """Without `classes`, a given model keeps its own."""
    torch.manual_seed(seed)
    if options.model is None:
        stock, preprocessing = new_model(options.backbone or PAPER_BACKBONE, options.detector, classes), Preprocessing()
    else:
        stock, preprocessing = load_model(options.model)
    detector = Detector(stock)
    if classes and classes != detector.classes:
        rows = {class_key(name): row for row, name in enumerate(detector.classes)}
        old_rows = [rows.get(class_key(name)) for name in classes]
        replace_classes(stock, classes, old_rows)
        new = [name for name, row in zip(classes, old_rows, strict=True) if row is None]
        names = textwrap.shorten(", ".join(new), 300) or "none"
        logger.info("The detector now has the data's %d classes. New to it: %s.", len(classes), names)
    if options.image_size is not None:
        preprocessing = replace(preprocessing, size=size_rule(options.image_size, options.max_image_size))
    return detector, preprocessing
