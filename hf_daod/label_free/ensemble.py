"""The fixed voters on pseudo-labels: the augmented source detector, any labeller, and the second opinion."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import xxhash
from torch import Tensor

from hf_daod.core.errors import UserError
from hf_daod.core.records import Detections
from hf_daod.core.structures import Size
from hf_daod.inference.predictor import in_batches
from hf_daod.inference.tta import Augmentation, detect_merged, merge
from hf_daod.label_free.constants import LABELLER_VOTES, MOST_CACHED_IMAGES
from hf_daod.label_free.second_opinion import TEACHING, load_backbone, with_heads
from hf_daod.label_free.token_head import TokenHead
from hf_daod.models.detector import Detector
from hf_daod.models.foundation import FoundationModel, Unavailable
from hf_daod.models.preprocessing import Preprocessing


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

    @cached_property
    def _backbone(self) -> FoundationModel:
        try:
            # Loading may draw weights that a checkpoint lacks, and a resumed run loads in the middle of another step.
            with torch.random.fork_rng(devices=[]):
                return load_backbone(self.second_opinion, self.detector.device)
        except Unavailable as error:
            raise UserError(f"This run began with a second opinion, and needs it to go on. {error}") from error

    def detect_augmented(self, pixels: Sequence[Tensor]) -> list[Detections]:
        detector = self.detector
        return in_batches(lambda x: detect_merged(detector, x, self.views), pixels, self.preprocessing, detector.device)

    def with_labeller(self, found: list[Detections], labelled: Sequence[Detections]) -> list[Detections]:
        if not self.labeller_knows:
            return found
        votes = np.stack([np.ones(len(self.labeller_knows)), LABELLER_VOTES * np.array(self.labeller_knows)])
        return [merge(pair, votes) for pair in zip(found, labelled, strict=True)]

    def compute(self, pixels: Sequence[Tensor], labelled: Sequence[Detections] = ()) -> list[Detections]:
        found = self.with_labeller(self.detect_augmented(pixels), labelled)
        if not self.heads:
            return found
        tokens = (self._backbone.tokens(image, self.grid)[TEACHING] for image in pixels)
        return [with_heads(own, self.heads, each) for own, each in zip(found, tokens, strict=True)]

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
