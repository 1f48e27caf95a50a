"""A second opinion that doesn't share the detector's errors: small heads on a frozen foundation model's tokens."""

import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from hf_daod import distributed
from hf_daod.batches.views import Sample
from hf_daod.core.files import file_digest
from hf_daod.core.records import Detections
from hf_daod.core.structures import Size
from hf_daod.inference.passes import Passes, Tensors
from hf_daod.inference.tta import merge
from hf_daod.models.foundation import FoundationModel, Unavailable
from hf_daod.pseudo_labels import constants
from hf_daod.pseudo_labels.from_labels import LabelledImages
from hf_daod.pseudo_labels.thresholds import class_thresholds
from hf_daod.pseudo_labels.token_head import TokenHead, classes_shown

logger = logging.getLogger(__name__)

NO_SECOND_OPINION = "none"
_IMAGES_FOR_GRID = 16
*TEACHING, JUDGING = range(len(constants.DEPTHS))  # an image's layers of tokens


def load_backbone(location: str, device: torch.device) -> FoundationModel:
    return FoundationModel(location, constants.DEPTHS, device)


def backbone_if_available(location: str, device: torch.device) -> tuple[FoundationModel | None, str]:
    """And what the summary says of it."""
    if location == NO_SECOND_OPINION:
        return None, NO_SECOND_OPINION
    backbone, reason = None, ""
    try:
        backbone = load_backbone(location, device)
    except Unavailable as error:
        reason = str(error)
    if reason := max(distributed.gather(reason)):  # all processes must take the same survey
        logger.warning("Going on without a second opinion, so the run may gain less. %s", reason)
        return None, "unavailable"
    return backbone, "used"


def patch_grid(sizes: Sequence[Size]) -> Size:
    """Rows and columns of patches for images like these. Images of another shape are stretched to it."""
    height, width = sorted(sizes, key=lambda size: size[1] / size[0])[len(sizes) // 2]
    wanted, finest = (math.sqrt(height * width / count) for count in (constants.LEAST_PATCHES, constants.MOST_PATCHES))
    side = max(min(wanted, constants.PIXELS_PER_PATCH), finest, constants.LEAST_PIXELS_PER_PATCH)
    return max(1, round(height / side)), max(1, round(width / side))


def images_that_fit(backbone: FoundationModel, grid: Size) -> int:
    """In the cache of tokens, which has two bytes a value."""
    return constants.MOST_TOKEN_BYTES // (2 * len(constants.DEPTHS) * backbone.width * math.prod(grid))


def source_examples(
    samples: Iterator[Sample], backbone: FoundationModel, passes: Passes
) -> tuple[list[Tensor], list[Detections]]:
    if not (first := list(itertools.islice(samples, _IMAGES_FOR_GRID))):
        return [], []
    grid = patch_grid([sample.size for sample in first])
    kept = list(itertools.islice(itertools.chain(first, samples), images_that_fit(backbone, grid)))
    return passes.tokens(backbone, [each.pixels for each in kept], grid), [each.objects for each in kept]


def layers_read(heads: Sequence[TokenHead]) -> set[int]:
    return {int(head.layer) for head in heads}


def _merge(found: Detections, heads: Sequence[TokenHead], theirs: Iterable[Detections], trust: Any) -> Detections:
    """A head has one vote, unless it could not learn the class. The detector has one for each layer that is read."""
    own = np.full(len(heads[0].votes), len(layers_read(heads))) * trust
    return merge([found, *theirs], np.stack([own, *(head.votes.cpu().numpy() for head in heads)]))


def with_heads(found: Detections, heads: Sequence[TokenHead], tokens: Tensor, trust: Any = 1) -> Detections:
    """`trust` multiplies the detector's vote, perhaps by class."""
    return _merge(found, heads, (head.detect(tokens[int(head.layer)]) for head in heads), trust)


@dataclass(frozen=True)
class _Examples:
    name: str  # of the head that learns them
    tokens: Sequence[Tensor]
    layer: int
    labels: Sequence[Detections]
    are_true: bool = False

    @property
    def key(self) -> str:
        digest = xxhash.xxh3_64()
        for tokens, found in zip(self.tokens, self.labels, strict=True):
            digest.update(tokens[self.layer].contiguous().numpy().data)
            digest.update(found.to_bytes())
        return f"{self.name} on {digest.hexdigest()}"


@dataclass(frozen=True)
class Fitting:
    """Fits heads on cached tokens, each (layers, rows, columns, width)."""

    classes: int
    device: torch.device
    target_tokens: Sequence[Tensor]
    target_found: Sequence[Detections]  # by the detector
    source_tokens: Sequence[Tensor]  # empty without source data
    source_labels: Sequence[Detections]
    passes: Passes = Passes()
    seed: int = 0
    labelled: LabelledImages | None = None  # of the target, and not among `target_tokens`

    def _weights(self, examples: _Examples) -> Tensors:
        tokens, labels = [each[examples.layer] for each in examples.tokens], examples.labels
        thresholds = np.zeros(self.classes, np.float32) if examples.are_true else class_thresholds(labels, self.classes)
        torch.manual_seed(self.seed + zlib.crc32(examples.name.encode()))  # whichever heads were fitted before
        head = TokenHead(tokens[0].shape[-1], self.classes, classes_shown(labels, thresholds), examples.layer).to(
            self.device
        )
        return head.fit(tokens, labels, thresholds, self.passes.bf16).state_dict()

    def _fit(self, *heads: _Examples) -> list[TokenHead]:
        # Runs that share their passes may have been tuned otherwise.
        weights = self.passes.tensors(
            f"head for {self.classes} classes, by {file_digest(Path(constants.__file__))}",
            self._weights,
            [(f"{each.key}, seed {self.seed}", each) for each in heads],
        )
        return [TokenHead.of(own, self.device) for own in weights]

    @cached_property
    def source_heads(self) -> list[TokenHead]:
        """One that learnt the source's true labels, unless it is blind on the target."""
        if not self.source_tokens:
            return []
        head = self._fit(_Examples("source", self.source_tokens, TEACHING[0], self.source_labels, are_true=True))[0]
        tokens = [each[TEACHING[0]] for each in self.target_tokens]
        thresholds = class_thresholds(self.target_found, self.classes)
        agreements = head.agreement_by_class(tokens, self.target_found, thresholds).values()
        return [head] if not agreements or mean(agreements) >= constants.SOURCE_HEAD_TRANSFER else []

    @cached_property
    def _labelled_heads(self) -> list[TokenHead]:
        """One that learnt all labelled images of the target, then one for each fold that learnt the other folds."""
        if (labelled := self.labelled) is None:
            return []
        folds = min(constants.FOLDS, count := len(labelled.truths))

        def examples(left_out: int | None) -> _Examples:
            places = [place for place in range(count) if place % folds != left_out]
            mirrored = places if labelled.mirrored_tokens else []
            tokens = [labelled.tokens[i] for i in places] + [labelled.mirrored_tokens[i] for i in mirrored]
            truths = [labelled.truths[i] for i in places] + [labelled.truths[i].mirrored() for i in mirrored]
            return _Examples(f"labels without {left_out}", tokens, TEACHING[0], truths, are_true=True)

        return self._fit(*map(examples, (None, *range(folds))))

    def on_labelled(self, heads: Sequence[TokenHead]) -> Callable[[np.ndarray], list[Detections]]:
        """The merged boxes on the labelled images, by the trust in the detector. No voter has learnt its image."""
        assert self.labelled is not None
        (whole, *by_fold), theirs = self._labelled_heads, []
        for place, tokens in enumerate(self.labelled.tokens):
            voters = (by_fold[place % len(by_fold)] if head is whole else head for head in heads)
            theirs.append([head.detect(tokens[int(head.layer)]) for head in voters])
        pairs = list(zip(self.labelled.found, theirs, strict=True))
        return lambda trust: [_merge(found, heads, others, trust) for found, others in pairs]

    def trust(self, heads: Sequence[TokenHead]) -> np.ndarray:
        return np.ones(self.classes) if self.labelled is None else self.labelled.trust(self.on_labelled(heads))

    def _merged(self, heads: Sequence[TokenHead]) -> list[Detections]:
        pairs, trust = zip(self.target_found, self.target_tokens, strict=True), self.trust(heads)
        return [with_heads(found, heads, tokens, trust) if heads else found for found, tokens in pairs]

    @cached_property
    def teaching_heads(self) -> list[TokenHead]:
        """Each learns the merged boxes of the voters before it."""
        heads = self.source_heads + self._labelled_heads[:1]
        for layer in TEACHING:
            heads = heads + self._fit(_Examples(f"layer {layer}", self.target_tokens, layer, self._merged(heads)))
        return heads

    @cached_property
    def labels(self) -> list[Detections]:
        """On the target's images, by the detector and the teaching heads."""
        return self._merged(self.teaching_heads)

    def reference(self, places: Sequence[int], found: Sequence[Detections]) -> list[Detections]:
        """The judge's boxes on the images at these places, given its own detections there.

        Its heads teach nobody, read another layer, and never saw the image that they label. They learn the `labels`
        of the other images: on the detector's own boxes they would count its corrected errors as new ones.
        """
        if len(self.target_tokens) < 2:
            return list(found)
        trust = self.trust(self.teaching_heads)
        others = self._fit(
            *(_Examples(f"half {n}", self.target_tokens[n::2], JUDGING, self.labels[n::2]) for n in (1, 0))
        )
        return [
            with_heads(own, [others[index % 2]], self.target_tokens[index], trust)
            for index, own in zip(places, found, strict=True)
        ]
