"""A run's data and first detector, checked before any training."""

import itertools
import logging
import re
from contextlib import suppress
from dataclasses import fields

import torch

from hf_daod.core.errors import UserError, require
from hf_daod.core.records import Dataset
from hf_daod.core.structures import Size
from hf_daod.data.classes import MatchedDataset, class_key, distinct_names, mapped_names, match_classes
from hf_daod.data.external_labels import ExternallyLabelled
from hf_daod.data.images import UnreadableImage, image_size
from hf_daod.data.opening import check_images, open_dataset
from hf_daod.data.options import DataOptions
from hf_daod.evaluation.scoring import scored_labels
from hf_daod.models.creation import PAPER_BACKBONE, new_model, replace_classes
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod.models.storage import load_model
from hf_daod.recipe.config import Recipe

logger = logging.getLogger(__name__)

_IMAGES_FOR_USUAL_SIZE = 9


def _trains_classes(recipe: Recipe) -> bool:
    """Whether the run begins with supervised training, and so may give the detector new classes."""
    return recipe.plan()[0].streams == ("source",)


def check_flags(recipe: Recipe) -> None:
    needed = {stream for stage in recipe.plan() for stream in stage.streams}
    if recipe.source is not None and "source" not in needed:
        raise UserError(f"{recipe.name} uses no source data. Give the images as --target, or use mrt with --source.")
    if recipe.target is not None and recipe.name == "source_only":
        raise UserError("source_only uses no target images. To score on labelled ones, give them as --val.")
    if recipe.pseudo_labels is not None and not hasattr(recipe, "teacher"):
        raise UserError(f"{recipe.name} has no teacher to merge --pseudo_labels with. Use dru, mean_teacher or mrt.")
    for stream in sorted(needed):
        if getattr(recipe, stream) is None:
            raise UserError(
                f"{recipe.name} needs --{stream}: {'labelled' if stream == 'source' else 'unlabelled'} images."
            )
    if recipe.model is None and not _trains_classes(recipe):
        raise UserError(f"{recipe.name} needs --model, the detector to adapt. hf-daod source_only trains one.")


def _open(recipe: Recipe, role: str) -> Dataset:
    location, options = getattr(recipe, role), getattr(recipe, f"{role}_options")
    try:
        dataset = open_dataset(location, options, purpose="val" if role == "val" else "train", labels=role != "target")
        if role != "target" and not dataset.classes:
            raise UserError(f"{location} has no labels. Only --target may be a bare folder of images.")
        check_images(dataset)
    except UserError as error:
        # Readers name their options as the commands with one dataset have them.
        flags = "|".join(option.name for option in fields(DataOptions))
        raise UserError(f"--{role}: " + re.sub(rf"--({flags})\b", rf"--{role}_options.\1", str(error))) from error
    count = "a stream" if dataset.size is None else f"{dataset.size:,} images"
    logger.info("%s: %s (%s), %s.", role, dataset.name, dataset.format, count)
    return dataset


def open_data(recipe: Recipe) -> dict[str, Dataset]:
    """By flag: "source", "target" and "val", where given. The target is opened without its labels."""
    return {role: _open(recipe, role) for role in ("source", "target", "val") if getattr(recipe, role) is not None}


def with_classes(recipe: Recipe, datasets: dict[str, Dataset], classes: tuple[str, ...]) -> dict[str, Dataset]:
    """The datasets with the detector's classes. Those that have them already are left as they are."""
    scored_labels(classes, recipe.score_classes if "val" in datasets else None)
    matched = dict(datasets)
    for role, dataset in datasets.items():
        if isinstance(dataset, MatchedDataset | ExternallyLabelled):
            continue
        if role != "target":
            matched[role] = match_classes(dataset, classes, recipe.class_map)
        elif recipe.pseudo_labels is not None:
            threshold = vars(recipe)["teacher"].threshold
            matched[role] = ExternallyLabelled(dataset, recipe.pseudo_labels, classes, recipe.class_map, threshold)
    return matched


def first_detector(recipe: Recipe, datasets: dict[str, Dataset]) -> tuple[Detector, Preprocessing]:
    classes: tuple[str, ...] = ()
    if _trains_classes(recipe):
        classes = tuple(recipe.classes or mapped_names(datasets["source"], recipe.class_map))
        require(distinct_names(classes) == classes, "classes", "without repeats")
    torch.manual_seed(recipe.seed)
    if recipe.model is None:
        stock, preprocessing = new_model(recipe.backbone or PAPER_BACKBONE, recipe.detector, classes), Preprocessing()
    else:
        stock, preprocessing = load_model(recipe.model)
    detector = Detector(stock)
    if classes and classes != detector.classes:
        rows = {class_key(name): row for row, name in enumerate(detector.classes)}
        old_rows = [rows.get(class_key(name)) for name in classes]
        replace_classes(stock, classes, old_rows)
        new = [name for name, row in zip(classes, old_rows, strict=True) if row is None]
        logger.info(
            "The detector now has the data's %d classes. New to it: %s.", len(classes), ", ".join(new) or "none"
        )
    if recipe.image_size is not None:
        size = size_rule(recipe.image_size, recipe.max_image_size)
        preprocessing = Preprocessing(size, preprocessing.mean, preprocessing.deviation)
    return detector, preprocessing


def usual_image_size(dataset: Dataset, preprocessing: Preprocessing) -> Size:
    """The middle one, by shape, of the first few images, resized."""
    sizes = []
    for record in itertools.islice(dataset, _IMAGES_FOR_USUAL_SIZE):
        with suppress(UnreadableImage):
            width, height = image_size(record)
            sizes.append(preprocessing.resized((height, width)))
    return sorted(sizes, key=lambda size: size[1] / size[0])[len(sizes) // 2]
