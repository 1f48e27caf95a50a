"""`hf_daod.Predictor`: a detector that is loaded once, with its threshold and the classes that are wanted of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, overload

from hf_daod.core.class_names import places_in
from hf_daod.core.errors import UserError, require, suggestion
from hf_daod.core.records import PLACEHOLDER, Record
from hf_daod.core.tiling import check_tile
from hf_daod.data.classes import distinct_names
from hf_daod.data.images.in_memory import GivenImages
from hf_daod.inference.objects import Prediction, check_threshold, confident
from hf_daod.inference.padding import IMAGES_AT_A_TIME, PaddingTrial
from hf_daod.inference.predictor import Result
from hf_daod.inference.tiled import detect
from hf_daod.models.fast.workspace import Workspace
from hf_daod.models.predict_only.zero_shot import ZeroShot
from hf_daod.models.storage import load_for_inference
from hf_daod_kernels import Backend


class Predictor:
    """Load a detector once, and call it on images.

    Args:
        model: A model folder, a run's output folder or a Hub id. Or a transformers detector or pipeline, which is
            copied. Or a Predictor, whose weights are shared, and whose threshold, classes and tile hold unless given.
        processor: A loaded model's processor. By default the pipeline's, or the one where the model was loaded from.
        threshold: The score above which a box counts as an object. By default the model's own.
        classes: What a zero-shot detector should find. Of another detector's classes, only these are kept.
        tile: See a larger image as overlapping tiles of this many pixels a side. By default as the model records; 0
            takes images whole.
        attention: The attention backend.
        device: Such as cpu, cuda or cuda:1. By default a loaded model's own, and otherwise a GPU if there is one.
    """

    threshold: float
    labels: list[int]  # of the classes that are kept

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        *,
        threshold: float | None = None,
        classes: Sequence[str] | None = None,
        tile: int | None = None,
        attention: Backend = "auto",
        device: str = "auto",
    ) -> None:
        check_threshold(threshold)
        check_tile(tile)
        names = None if classes is None else _class_names(classes)
        if isinstance(model, Predictor):
            if processor is not None or (attention, device) != ("auto", "auto"):
                raise UserError("A Predictor keeps its processor, attention and device. Give them when you load it.")
            vars(self).update(vars(model))
        else:
            self.detector, self.preprocessing = load_for_inference(
                model, attention, str(device), names, processor=processor
            )
            on_cpu = self.detector.device.type == "cpu"
            self.workspace = Workspace(self.preprocessing.short_side * self.preprocessing.long_side * on_cpu)
            self.threshold, self.labels = self.detector.threshold, _labels_of(None, self.classes)
        if names is not None:
            if isinstance(self.detector, ZeroShot) and names != self.classes:
                self.detector = self.detector.prompted_with(names)
            self.labels = _labels_of(names, self.classes)
        if threshold is not None:
            self.threshold = threshold
        if tile is not None:
            self.preprocessing = replace(self.preprocessing, tile=tile or None)
        self.padding = PaddingTrial(self.detector, self.preprocessing)

    @property
    def classes(self) -> tuple[str, ...]:
        """All of the model's, in the order of its labels."""
        return self.detector.classes

    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Prediction]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: object) -> Prediction: ...

    def __call__(self, images: Any) -> Prediction | list[Prediction]:
        """The objects in an image: a path, a PIL image, or an RGB array or tensor. A list of them gives a list."""
        if isinstance(images, list | tuple):
            return self.predictions(GivenImages(images))
        return self.predictions([GivenImages(images)[0]])[0]

    def predictions(self, records: Iterable[Record]) -> list[Prediction]:
        return [confident(result, self.classes, self.threshold, self.labels) for result in self.results(records)]

    def results(self, records: Iterable[Record]) -> Iterator[Result]:
        """With the detections of all classes, also below the threshold."""
        find = partial(detect, self.detector, self.preprocessing, all_above=self.threshold)
        with self.workspace.lent():
            records = iter(records) if self.padding.is_open else records
            while self.padding.is_open and (first := list(islice(records, IMAGES_AT_A_TIME))):
                self.padding.look_at(first)
                yield from find(first)
            yield from find(records)


def _class_names(classes: Sequence[str]) -> tuple[str, ...]:
    given = [classes] if isinstance(classes, str) else list(classes)
    require(all(isinstance(name, str) for name in given), "classes", "names")
    names = distinct_names(name for name in given if name != PLACEHOLDER)
    require(bool(names), "classes", "at least one name")
    return names


def _labels_of(names: Sequence[str] | None, classes: Sequence[str]) -> list[int]:
    """The labels with these names, or with any."""
    known = {label: name for label, name in enumerate(classes) if name != PLACEHOLDER}
    places = places_in(classes, names or ())
    for name in (name for name, place in zip(names or (), places, strict=True) if place not in known):
        raise UserError(
            f"--classes names {name}, which the model lacks.{suggestion(name, list(known.values()))} "
            f"It has: {', '.join(known.values())}."
        )
    return [label for label in known if names is None or label in places]
