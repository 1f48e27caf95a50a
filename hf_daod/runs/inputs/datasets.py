"""A run's data, checked before any training."""

import itertools
import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any

from hf_daod.core.errors import UserError, require
from hf_daod.core.records import Dataset
from hf_daod.core.structures import Size
from hf_daod.data.classes import MatchedDataset, distinct_names, mapped_names, match_classes, renamed
from hf_daod.data.cleaning import describe_problem, why_no_labels
from hf_daod.data.external_labels import ExternallyLabelled
from hf_daod.data.holdout import HeldOut, check_share
from hf_daod.data.images.decoding import UnreadableImage, image_size
from hf_daod.data.images.duplicates import shared_images
from hf_daod.data.indexed import listed
from hf_daod.data.joining import join
from hf_daod.data.opening import check_images, open_dataset
from hf_daod.data.options import DataOptions
from hf_daod.data.splits import Purpose
from hf_daod.data.suggested import require_corrections
from hf_daod.data.tiles import with_tiles
from hf_daod.data.video.facts import expected_images
from hf_daod.evaluation.scoring import scored_labels
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.runs.inputs.data_objects import given_as

logger = logging.getLogger(__name__)

_IMAGES_FOR_USUAL_SIZE = 9
_SHARED_IMAGES_LOGGED = 3
ROLES = ("source", "target", "target_labels", "val")
REPEATABLE = ("target", "val")
_WITHOUT_LABELS = {
    "source": "Only adapt with a --model takes a source without any.",
    "target_labels": "Give the label file that your labelling tool exported.",
    "val": "Only --target may be a bare folder of images, or video.",
}
NO_OBJECTS: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    source: str | None = None
    """Labelled images: a file, a folder or hf://datasets/ORG/NAME."""
    target: str | list[str] | None = None
    """Images or video of the new domain. Their labels, if any, are never used. Repeatable."""
    target_labels: str | None = None
    """A few labelled images of the new domain, for adapt. `hf-daod suggest` picks them."""
    val: str | list[str] | None = None
    """Labelled images to report on, never to decide on. Repeatable, as for the new domain and the old one."""
    val_share: float | None = None
    """Report on only this share of --val, or of --source without one, and keep it out of training. Such as 0.2."""
    val_seed: int = 0
    """Chooses that share. It is apart from --seed, so that runs with other seeds are scored on the same images."""
    pseudo_labels: str | None = None
    """Another model's detections on --target, to merge with the teacher's: a COCO file, or an Ultralytics folder."""
    labeller: str | None = None
    """A stronger detector that labels --target once: a folder or a Hub id. A zero-shot one is given the classes."""
    source_options: DataOptions = DataOptions()
    target_options: DataOptions = DataOptions()
    target_labels_options: DataOptions = DataOptions()
    val_options: DataOptions = DataOptions()
    classes: list[str] | None = None
    """Keep only these classes, with their weights. Labelled training images may add some, and by default do."""
    class_map: dict[str, str | None] = field(default_factory=dict)
    """Renames, merges or drops (null) the data's classes."""
    score_classes: list[str] | None = None
    """The classes to score. By default all that the detector and --val share."""

    def __post_init__(self) -> None:
        for role in (role for role in REPEATABLE if isinstance(getattr(self, role), list)):
            given = getattr(self, role)
            require(bool(given) and all(given), role, "a path, not empty")
            places = [os.path.realpath(os.path.expanduser(each)) for each in given]
            for repeat in (each for each, place in zip(given, places, strict=True) if places.count(place) > 1):
                raise UserError(f"--{role} names {repeat} twice. Give it once.")
            if len(given) == 1:  # the same run as with no list
                object.__setattr__(self, role, given[0])
        if self.labeller is not None and self.pseudo_labels is not None:
            raise UserError("Give --labeller or --pseudo_labels, not both.")
        if self.labeller is not None and self.target_labels is not None:
            raise UserError("Give --labeller or --target_labels, not both. `suggest` can take the labeller as --model.")
        check_share(self.val_share)
        require(self.val_share is None or not isinstance(self.val, list), "val_share", "given with only one --val")
        if self.val_share is not None and self.val is None:
            if self.source is None:
                raise UserError("--val_share needs labelled images to take it from. Give them as --val.")
            object.__setattr__(self, "val", self.source)
            if self.val_options == DataOptions():
                object.__setattr__(self, "val_options", self.source_options)

    def source_joins_target(self, has_labels: bool) -> bool:
        """Whether the recipe takes such a --source as a further --target."""
        return False

    def with_source_in_target(self) -> Any:
        raise NotImplementedError

    def locations(self, role: str) -> list[str]:
        given = getattr(self, role)
        return [given] if isinstance(given, str) else given or []


def _open(inputs: InputOptions, role: str, location: str, objects: Mapping[str, Any]) -> Dataset:
    options = getattr(inputs, f"{role}_options")
    purpose: Purpose = "val" if role == "val" and inputs.val_share is None else "train"
    try:
        dataset = open_dataset(given_as(location, objects), options, purpose=purpose, labels=role != "target")
        if role == "source" and inputs.source_joins_target(bool(dataset.classes)):
            dataset = open_dataset(given_as(location, objects), options, purpose=purpose, labels=False)
        elif role != "target" and not dataset.classes:
            raise UserError(f"{location} has no labels.{why_no_labels(dataset)} {_WITHOUT_LABELS[role]}")
        check_images(dataset)
        if role == "target_labels":
            require_corrections(dataset)
    except UserError as error:
        # Readers name their options as the commands with one dataset have them.
        flags = "|".join(option.name for option in fields(DataOptions))
        raise UserError(f"--{role}: " + re.sub(rf"--({flags})\b", rf"--{role}_options.\1", str(error))) from error
    count = "a stream" if (size := expected_images(dataset)) is None else f"{size:,} image" + "s" * (size != 1)
    logger.info("%s: %s (%s), %s.", role, dataset.name, dataset.format, count)
    return dataset


def open_data(inputs: InputOptions, objects: Mapping[str, Any] = NO_OBJECTS) -> dict[str, Dataset]:
    """By flag: each of `ROLES`, where given, and any "val 2" and so on. The target has no labels.

    `objects` has the `datasets` objects that locations stand for.
    """
    parts = {role: [_open(inputs, role, each, objects) for each in inputs.locations(role)] for role in ROLES}
    if inputs.val_share is not None:
        (pool,) = parts["val"]
        held_out = HeldOut(pool, inputs.val_share, inputs.val_seed)
        logger.info("val: %d of those images are held out.", held_out.dataset.size)
        parts["val"] = [held_out.dataset]
        for role in ("source", "target", "target_labels"):
            parts[role] = [
                held_out.removed_from(part) if location == inputs.val or shared_images(pool, part) else part
                for location, part in zip(inputs.locations(role), parts[role], strict=True)
            ]
    if parts["source"] and not parts["source"][0].classes:
        parts["target"] += parts.pop("source")
    further = {f"val {number}": each for number, each in enumerate(parts["val"][1:], 2)}
    return {role: join(own if role != "val" else own[:1]) for role, own in parts.items() if own} | further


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
            matched[role] = ExternallyLabelled(dataset, inputs.pseudo_labels, classes, inputs.class_map)
    return matched


def as_trained_on(datasets: Mapping[str, Dataset], tile: int | None, whole_target: bool = False) -> dict[str, Dataset]:
    """Validation images stay whole, since scores are of those."""
    return {
        role: own if role.startswith("val") else with_tiles(own, tile, whole_target and role == "target")
        for role, own in datasets.items()
    }


def source_classes(inputs: InputOptions, source: Dataset) -> tuple[str, ...]:
    classes = tuple(inputs.classes or mapped_names(source, inputs.class_map))
    require(distinct_names(classes) == classes, "classes", "without repeats")
    return classes


def taught_classes(inputs: InputOptions, datasets: Mapping[str, Dataset]) -> tuple[str, ...]:
    """Those that --target_labels has objects of."""
    if (labelled := datasets.get("target_labels")) is None:
        return ()
    shown = {label for record in labelled if record.annotations for label in record.annotations.labels.tolist()}
    names = renamed(labelled.classes, inputs.class_map)
    if not (taught := distinct_names(name for label, name in enumerate(names) if name and label in shown)):
        raise UserError(f"--target_labels {labelled.name} has no object. Draw the boxes, or leave the flag out.")
    return taught


def leaked_images(datasets: Mapping[str, Dataset]) -> dict[str, list[str]]:
    """Tell and give the names of each --val's images that --source has too, and of all that --target_labels has."""
    leaked = defaultdict[str, list[str]](list)
    for role, taught in itertools.product(datasets, ("source", "target_labels")):
        if not role.startswith("val") or taught not in datasets:
            continue
        if names := [name for name, _ in shared_images(datasets[role], datasets[taught])]:
            problem = f"Images of --{role} that --{taught} has too"
            told = describe_problem(problem, len(names), names[:_SHARED_IMAGES_LOGGED])
            logger.warning("%s. The run learns from their labels, so its scores will be too high.", told)
            leaked[role if taught == "source" else taught] += names
    return leaked


def usual_image_size(dataset: Dataset, preprocessing: Preprocessing) -> Size:
    """The middle one, by shape, of the first few images, resized."""
    sizes = []
    for record in itertools.islice(listed(dataset), _IMAGES_FOR_USUAL_SIZE):
        with suppress(UnreadableImage):
            width, height = image_size(record)
            sizes.append(preprocessing.resized((height, width)))
    return sorted(sizes, key=lambda size: size[1] / size[0])[len(sizes) // 2]
