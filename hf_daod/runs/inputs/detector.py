"""The detector that a run starts from."""

import difflib
import logging
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from hf_daod.core.class_names import class_key, places_in
from hf_daod.core.errors import UserError, require
from hf_daod.core.records import PLACEHOLDER
from hf_daod.core.tiling import check_tile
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
    tile: int | None = None
    """See larger images as overlapping tiles of this many pixels a side. By default as --model records; 0 for none."""

    def __post_init__(self) -> None:
        check_tile(self.tile)
        require(self.image_size is None or self.image_size > 0, "image_size", "positive")
        if self.max_image_size is not None:
            require(self.image_size is not None, "max_image_size", "given with --image_size")
            require(self.max_image_size >= (self.image_size or 0), "max_image_size", "at least --image_size")
        if self.model is not None and (self.backbone is not None or self.detector != DetectorConfig()):
            raise UserError("--backbone and --detector describe a new detector. Leave them out, or leave out --model.")


def _narrowed(detector: Detector, wanted: Sequence[str], taught: Sequence[str]) -> tuple[str, ...]:
    """In the model's own spelling. Without any `wanted`, all of its own and those `taught`."""
    places = places_in(detector.classes, taught)
    new = [name for name, place in zip(taught, places, strict=True) if place is None]
    classes = (*(name for name in detector.classes if name != PLACEHOLDER or not new), *new)
    if not wanted:
        return classes
    own, places = {class_key(name): name for name in classes}, places_in(classes, wanted)
    for name in (name for name, place in zip(wanted, places, strict=True) if place is None):
        near = [own[key] for key in difflib.get_close_matches(class_key(name), own)]
        names = ", ".join(near) or textwrap.shorten(", ".join(own.values()), 1000)
        raise UserError(
            f"--classes has {name}, which the model lacks. Its {'nearest' if near else 'own'} classes: {names}. "
            "New classes need labelled images: adapt --target_labels, or source_only."
        )
    require(len(set(places)) == len(wanted), "classes", "without repeats")
    return tuple(classes[place] for place in places if place is not None)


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
        detector, preprocessing = load_detector(options.model, needs_processor=options.image_size is None)
    classes = tuple(classes) if may_add_classes else _narrowed(detector, classes, taught)
    if classes and classes != detector.classes:
        old_rows = places_in(detector.classes, classes)
        detector.replace_classes(classes, old_rows)
        new = [name for name, row in zip(classes, old_rows, strict=True) if row is None]
        names = textwrap.shorten(", ".join(new), 300) or "none"
        logger.info("The detector's classes are now %d. New to it: %s.", len(classes), names)
    if options.image_size is not None:
        preprocessing = detector.at_size(preprocessing, options.image_size, options.max_image_size)
        detector.prepare_for(preprocessing)
    return detector, preprocessing if options.tile is None else replace(preprocessing, tile=options.tile or None)
