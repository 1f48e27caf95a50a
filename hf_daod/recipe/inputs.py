"""A run's data, checked before any training."""

import itertools
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields

from hf_daod.core.errors import UserError, require
from hf_daod.core.records import Dataset
from hf_daod.core.structures import Size
from hf_daod.data.classes import MatchedDataset, distinct_names, mapped_names, match_classes
from hf_daod.data.cleaning import describe_problem
from hf_daod.data.duplicates import shared_images
from hf_daod.data.external_labels import ExternallyLabelled
from hf_daod.data.images import UnreadableImage, image_size
from hf_daod.data.opening import check_images, open_dataset
from hf_daod.data.options import DataOptions
from hf_daod.evaluation.scoring import scored_labels
from hf_daod.models.preprocessing import Preprocessing

logger = logging.getLogger(__name__)

_IMAGES_FOR_USUAL_SIZE = 9
_SHARED_IMAGES_LOGGED = 3


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    source: str | None = None
    """Labelled images: a file, a folder or hf://datasets/ORG/NAME."""
    target: str | None = None
    """Images of the new domain. Their labels, if any, are never used."""
    val: str | None = None
    """Labelled images to report on, never to decide on."""
    pseudo_labels: str | None = None
    """Another model's detections on --target, as a COCO dataset file. They are merged with the teacher's."""
    source_options: DataOptions = DataOptions()
    target_options: DataOptions = DataOptions()
    val_options: DataOptions = DataOptions()
    classes: list[str] | None = None
    """The classes of a detector that trains on --source first. By default the data's."""
    class_map: dict[str, str | None] = field(default_factory=dict)
    """Renames, merges or drops (null) the data's classes."""
    score_classes: list[str] | None = None
    """The classes to score. By default all that the detector and --val share."""


def _open(inputs: InputOptions, role: str) -> Dataset:
    location, options = getattr(inputs, role), getattr(inputs, f"{role}_options")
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


def open_data(inputs: InputOptions) -> dict[str, Dataset]:
    """By flag: "source", "target" and "val", where given. The target is opened without its labels."""
    return {role: _open(inputs, role) for role in ("source", "target", "val") if getattr(inputs, role) is not None}


def with_classes(inputs: InputOptions, datasets: dict[str, Dataset], classes: tuple[str, ...]) -> dict[str, Dataset]:
    """The datasets with the detector's classes. Those that have them already are left as they are."""
    scored_labels(classes, inputs.score_classes if "val" in datasets else None)
    matched = dict(datasets)
    for role, dataset in datasets.items():
        if isinstance(dataset, MatchedDataset | ExternallyLabelled):
            continue
        if role != "target":
            matched[role] = match_classes(dataset, classes, inputs.class_map)
        elif inputs.pseudo_labels is not None:
            matched[role] = ExternallyLabelled(dataset, inputs.pseudo_labels, classes, inputs.class_map, 0)
    return matched


def source_classes(inputs: InputOptions, source: Dataset) -> tuple[str, ...]:
    classes = tuple(inputs.classes or mapped_names(source, inputs.class_map))
    require(distinct_names(classes) == classes, "classes", "without repeats")
    return classes


def leaked_images(datasets: Mapping[str, Dataset]) -> list[str]:
    """Tell and give the names of the images of --val that --source has too."""
    if "val" not in datasets or "source" not in datasets:
        return []
    names = [name for name, _ in shared_images(datasets["val"], datasets["source"])]
    if names:
        told = describe_problem("Images of --val that --source has too", len(names), names[:_SHARED_IMAGES_LOGGED])
        logger.warning("%s. The run learns from their labels, so its scores will be too high.", told)
    return names


def usual_image_size(dataset: Dataset, preprocessing: Preprocessing) -> Size:
    """The middle one, by shape, of the first few images, resized."""
    sizes = []
    for record in itertools.islice(dataset, _IMAGES_FOR_USUAL_SIZE):
        with suppress(UnreadableImage):
            width, height = image_size(record)
            sizes.append(preprocessing.resized((height, width)))
    return sorted(sizes, key=lambda size: size[1] / size[0])[len(sizes) // 2]
