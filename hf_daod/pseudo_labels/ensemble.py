"""The fixed voters on pseudo-labels: the augmented source detector, any labeller, and the second opinion."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hf_daod.core.errors import UserError
from hf_daod.core.grouping import grouped
from hf_daod.core.records import CONFIDENT, Detections
from hf_daod.core.structures import Size, TargetBatch
from hf_daod.inference.passes import Passes, image_key
from hf_daod.inference.tta import Augmentation, merge, on_common_scale
from hf_daod.models.detector import Detector
from hf_daod.models.foundation import FoundationModel, Unavailable
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.constants import LABELLER_VOTES, TEACHER_LIMIT
from hf_daod.pseudo_labels.looks import Looks
from hf_daod.pseudo_labels.second_opinion import load_backbone, with_heads
from hf_daod.pseudo_labels.token_head import TokenHead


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
    trust: Sequence[float] = ()  # by class, a factor on the detector's vote. Only target labels set it.
    passes: Passes = Passes()  # shared only during the survey

    @property
    def is_enlarged(self) -> bool:
        return any(view.is_enlarged for view in self.views)

    @cached_property
    def _backbone(self) -> FoundationModel:
        try:
            # Loading may draw weights that a checkpoint lacks, and a resumed run loads in the middle of another step.
            with torch.random.fork_rng(devices=[]):
                return load_backbone(self.second_opinion, self.detector.device)
        except Unavailable as error:
            raise UserError(f"This run began with a second opinion, and needs it to go on. {error}") from error

    def detect_in_view(self, pixels: Sequence[Tensor], view: Augmentation) -> list[Detections]:
        """The source detector's own boxes and scores, with the statistics of each image's look."""
        found: dict[int, Detections] = {}
        looks = map(self.looks.of, pixels) if self.by_look else itertools.repeat(0)
        for look, places in grouped(zip(looks, range(len(pixels)), strict=False)).items():
            detector, own = self.by_look[look] if self.by_look else self.detector, [pixels[i] for i in places]
            found |= zip(places, self.passes.detect(detector, own, self.preprocessing, view), strict=True)
        return [found[place] for place in range(len(pixels))]

    def with_labeller(self, found: list[Detections], labelled: Sequence[Detections]) -> list[Detections]:
        if not self.labeller_knows:
            return found
        votes = np.stack([np.ones(len(self.labeller_knows)), LABELLER_VOTES * np.array(self.labeller_knows)])
        return [merge(pair, votes) for pair in zip(found, labelled, strict=True)]

    def compute(self, pixels: Sequence[Tensor], labelled: Sequence[Detections] = ()) -> list[Detections]:
        """On resized uint8 images. `labelled` has the labeller's boxes on each, if it votes."""
        by_image = zip(*(self.detect_in_view(pixels, view) for view in self.views), strict=True)
        found = [merge([on_common_scale(own, self.threshold) for own in opinions]) for opinions in by_image]
        found = self.with_labeller(found, labelled)
        if not self.heads:
            return found
        tokens = self.passes.tokens(self._backbone, pixels, self.grid)
        return [
            with_heads(own, self.heads, each, np.array(self.trust or 1))
            for own, each in zip(found, tokens, strict=True)
        ]

    def __call__(self, batch: TargetBatch) -> list[Detections]:
        """As a `BoxSource`. It knows each image the right way round."""

        def turned(images: Sequence[Detections]) -> list[Detections]:
            return [own.mirrored() if mirrored else own for own, mirrored in zip(images, batch.mirrored, strict=True)]

        pixels = [own.flip(2) if mirrored else own for own, mirrored in zip(batch.pixels, batch.mirrored, strict=True)]
        return turned(self.detect(pixels, turned(batch.external)))

    def detect(self, pixels: Sequence[Tensor], labelled: Sequence[Detections] = ()) -> list[Detections]:
        """As `compute`, from what is `known`. Only an image that a run didn't foresee, as of --val, is new."""
        keys = list(map(image_key, pixels))
        for index, key in enumerate(keys):
            if key not in self.known:
                # One by one, since a batch rounds differently, and a resumed run meets other batches of new images.
                with torch.autocast(self.detector.device.type, enabled=False):
                    (self.known[key],) = self.compute([pixels[index]], labelled[index : index + 1])
        return [self.known[key] for key in keys]
