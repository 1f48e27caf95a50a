"""The detector that a run starts from."""

import difflib
import logging
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hf_daod.core.errors import UserError, require
from hf_daod.data.classes import class_key
from hf_daod.models.creation import PAPER_BACKBONE, DetectorConfig, new_model
from hf_daod.models.detector import Detector
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.storage import load_detector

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


def _narrowed(detector: Detector, wanted: Sequence[str], taught: Sequence[str]) -> tuple[str, ...]:
    """In the model's own spelling. Without any `wanted`, all of its own and those `taught`."""
    known = set(map(class_key, detector.classes))
    classes = (*detector.classes, *(name for name in taught if class_key(name) not in known))
    if not wanted:
        return classes
    own = {class_key(name): name for name in classes}
    require(len(set(map(class_key, wanted))) == len(wanted), "classes", "without repeats")
    for name in wanted:
        if class_key(name) not in own:
            near = [own[key] for key in difflib.get_close_matches(class_key(name), own)]
            names = ", ".join(near) or textwrap.shorten(", ".join(own.values()), 1000)
            raise UserError(
                f"--classes has {name}, which the model lacks. Its {'nearest' if near else 'own'} classes: {names}. "
                "New classes need labelled images: adapt --target_labels, or source_only."
            )
    return tuple(own[class_key(name)] for name in wanted)


def first_detector(
    options: DetectorOptions,
    classes: Sequence[str],
    seed: int,
    may_add_classes: bool = True,
    taught: Sequence[str] = (),
) -> tuple[Detector, Preprocessing]:
    """Without `classes`, a given model keeps its own."""
    torch.manual_seed(seed)
    if options.model is None:
        detector = as_detector(new_model(options.backbone or PAPER_BACKBONE, options.detector, classes))
        preprocessing = Preprocessing()
    else:
        detector, preprocessing = load_detector(options.model)
    classes = tuple(classes) if may_add_classes else _narrowed(detector, classes, taught)
    if classes and classes != detector.classes:
        rows = {class_key(name): row for row, name in enumerate(detector.classes)}
        old_rows = [rows.get(class_key(name)) for name in classes]
        detector.replace_classes(classes, old_rows)
        new = [name for name, row in zip(classes, old_rows, strict=True) if row is None]
        names = textwrap.shorten(", ".join(new), 300) or "none"
        logger.info("The detector's classes are now %d. New to it: %s.", len(classes), names)
    if options.image_size is not None:
        preprocessing = detector.at_size(preprocessing, options.image_size, options.max_image_size)
    return detector, preprocessing
