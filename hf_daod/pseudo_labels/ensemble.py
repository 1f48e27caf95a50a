"""The fixed voters on pseudo-labels: the augmented source detector, any labeller, and the second opinion."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
import xxhash
from torch import Tensor

from hf_daod.batches.views import Sample
from hf_daod.core.errors import UserError
from hf_daod.core.grouping import batched, grouped
from hf_daod.core.records import CONFIDENT, Detections
from hf_daod.core.structures import Images, Size, TargetBatch
from hf_daod.inference.predictor import in_batches
from hf_daod.inference.tta import Augmentation, detect_augmented, detect_merged, merge
from hf_daod.models.detector import Detector
from hf_daod.models.foundation import FoundationModel, Unavailable
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.constants import LABELLER_VOTES, MOST_CACHED_IMAGES, TEACHER_LIMIT
from hf_daod.pseudo_labels.looks import Looks
from hf_daod.pseudo_labels.second_opinion import TEACHING, Fitting, load_backbone, source_examples, with_heads
from hf_daod.pseudo_labels.token_head import TokenHead

_IMAGES_AT_A_TIME = 16  # of which only tokens and boxes are kept


def image_key(pixels: Tensor) -> str:
    """By content, so that names, copies and edits of the data don't matter."""
    return xxhash.xxh3_64_hexdigest(pixels.permute(1, 2, 0).contiguous().numpy().data, seed=pixels.shape[1])


@dataclass
class Ensemble:
    """Its answer for an image never changes, so it is computed once. Boxes are relative."""

    detector: Detector
    preprocessing: Preprocessing
    views: Sequence[Augmentation]
    second_opinion: str = ""  # the backbone that `heads` read, at `grid`
    heads: Sequence[TokenHead] = ()
    grid: Size = (0, 0)
    known: dict[str, Detections] = field(default_factory=dict)  # by `image_key`
    labeller_knows: Sequence[bool] = ()  # by class; empty if no labeller votes
    looks: Looks = Looks()
    by_look: Sequence[Detector] = ()  # in place of `detector`, where the looks need different norms
    threshold: float = CONFIDENT  # of the detector's kind of scores, which are brought to the common scale
    teacher_limit: float | None = TEACHER_LIMIT  # times a class's threshold, on the score of a teacher that votes too

    @cached_property
    def _backbone(self) -> FoundationModel:
        try:
            # Loading may draw weights that a checkpoint lacks, and a resumed run loads in the middle of another step.
            with torch.random.fork_rng(devices=[]):
                return load_backbone(self.second_opinion, self.detector.device)
        except Unavailable as error:
            raise UserError(f"This run began with a second opinion, and needs it to go on. {error}") from error

    def with_suited_norms(
        self, detect: Callable[[Detector, Images], list[Detections]], pixels: Sequence[Tensor], zoom: float = 1
    ) -> list[Detections]:
        """`detect`'s boxes on each image, by the source detector with the statistics of the image's look."""
        found: dict[int, Detections] = {}
        looks = map(self.looks.of, pixels) if self.by_look else itertools.repeat(0)
        for look, places in grouped(zip(looks, range(len(pixels)), strict=False)).items():
            detector, own = self.by_look[look] if self.by_look else self.detector, [pixels[i] for i in places]
            found |= zip(
                places,
                in_batches(partial(detect, detector), own, self.preprocessing, detector.device, zoom),
                strict=True,
            )
        return [found[place] for place in range(len(pixels))]

    def detect_in_view(self, pixels: Sequence[Tensor], view: Augmentation) -> list[Detections]:
        """The source detector's own boxes and scores."""
        return self.with_suited_norms(partial(detect_augmented, augmentation=view), pixels, view.scale)

    def with_labeller(self, found: list[Detections], labelled: Sequence[Detections]) -> list[Detections]:
        if not self.labeller_knows:
            return found
        votes = np.stack([np.ones(len(self.labeller_knows)), LABELLER_VOTES * np.array(self.labeller_knows)])
        return [merge(pair, votes) for pair in zip(found, labelled, strict=True)]

    def compute(self, pixels: Sequence[Tensor], labelled: Sequence[Detections] = ()) -> list[Detections]:
        detect = partial(detect_merged, augmentations=self.views, threshold=self.threshold)
        found = self.with_suited_norms(detect, pixels, max(view.scale for view in self.views))
        found = self.with_labeller(found, labelled)
        if not self.heads:
            return found
        tokens = (self._backbone.tokens(image, self.grid)[TEACHING] for image in pixels)
        return [with_heads(own, self.heads, each) for own, each in zip(found, tokens, strict=True)]

    def label_ahead(self, samples: Iterable[Sample]) -> list[Detections]:
        """In batches, which is faster than as training meets them."""
        found: list[Detections] = []
        for chunk in batched(samples, _IMAGES_AT_A_TIME):
            pixels = [sample.pixels for sample in chunk]
            found += self.compute(pixels, [sample.objects for sample in chunk])
            self.known |= zip(map(image_key, pixels), found[-len(chunk) :], strict=True)
        return found

    def fit_heads(self, backbone: FoundationModel, target: Iterable[Sample], source: Iterator[Sample]) -> Fitting:
        """Add the second opinion, which learns from the other voters on `target` and from the labels of `source`."""
        keys, found, tokens = list[str](), list[Detections](), list[Tensor]()
        for chunk in batched(target, _IMAGES_AT_A_TIME):
            keys += (image_key(sample.pixels) for sample in chunk)
            found += self.label_ahead(chunk)
            tokens += (backbone.tokens(sample.pixels, self.grid) for sample in chunk)
        classes = len(self.detector.classes)
        fitting = Fitting(classes, self.detector.device, tokens, found, *source_examples(source, backbone))
        self.heads, self.known = fitting.teaching_heads, dict(zip(keys, fitting.labels, strict=True))
        return fitting

    def __call__(self, batch: TargetBatch) -> list[Detections]:
        """As a `BoxSource`. It knows each image the right way round."""

        def turned(images: Sequence[Detections]) -> list[Detections]:
            return [own.mirrored() if mirrored else own for own, mirrored in zip(images, batch.mirrored, strict=True)]

        pixels = [own.flip(2) if mirrored else own for own, mirrored in zip(batch.pixels, batch.mirrored, strict=True)]
        return turned(self.detect(pixels, turned(batch.external)))

    def detect(self, pixels: Sequence[Tensor], labelled: Sequence[Detections] = ()) -> list[Detections]:
        """On resized uint8 images. `labelled` has the labeller's boxes on each, if it votes."""
        keys, device = list(map(image_key, pixels)), self.detector.device
        new = {key: index for index, key in enumerate(keys) if key not in self.known}
        # A batch rounds differently from its single images, and a resumed run meets other batches of new images. Only
        # a CPU promises to resume bit for bit, and only a GPU needs batches.
        groups = [[index] for index in new.values()] if device.type == "cpu" else [list(new.values())]
        with torch.autocast(device.type, enabled=False):
            answers = [self.compute([pixels[i] for i in own], [labelled[i] for i in own if labelled]) for own in groups]
        found = dict(zip(new, itertools.chain(*answers), strict=True))
        if len(self.known) < MOST_CACHED_IMAGES:
            self.known |= found
        return [found[key] if key in found else self.known[key] for key in keys]
