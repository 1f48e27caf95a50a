"""A fixed handful of target images, on which detectors are compared without labels."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from hf_daod.batches.collation import normalise, to_unit
from hf_daod.batches.views import Sample, View, make_sample
from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic, remove_drafts
from hf_daod.core.records import Dataset
from hf_daod.core.structures import Images
from hf_daod.data.images import UnreadableImage
from hf_daod.inference.predictor import in_batches
from hf_daod.inference.tta import FAINT, Found, Look, look_at
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing

_KEPT = ("pixels", "boxes", "labels", "scores")
_LARGEST_PATCH = 320  # pixels a side, so that one pass over all patches fits any device


@dataclass
class Probe:
    """Images are drawn on first use, which is on the main process alone.

    They are kept in `file`, so that a resumed run compares on the same ones even if the data was repaired or extended.
    """

    dataset: Dataset
    preprocessing: Preprocessing
    count: int
    seed: int
    device: torch.device
    file: Path

    @cached_property
    def samples(self) -> list[Sample]:
        remove_drafts(self.file.parent)  # the file is written only once, so no later write would clear them
        if not self.file.exists():
            tensors = {
                f"{i}/{name}": getattr(s, name).contiguous() for i, s in enumerate(self._draw()) for name in _KEPT
            }
            with atomic(self.file) as draft:
                save_file(tensors, draft)
        tensors = load_file(self.file)
        rows = ([tensors[f"{i}/{name}"] for name in _KEPT] for i in range(len(tensors) // len(_KEPT)))
        return [Sample(pixels, boxes, labels, scores) for pixels, boxes, labels, scores in rows]

    def _draw(self) -> list[Sample]:
        samples, stream = [], self.dataset.endless(self.seed)
        for index, (record, _) in enumerate(itertools.islice(stream, min(self.count, self.dataset.size or self.count))):
            with suppress(UnreadableImage):  # training names and counts it
                samples.append(make_sample(record, View(), self.preprocessing, index))
        if not samples:
            raise UserError(f"None of {self.count} random images of --target is readable. Repair or remove them.")
        return samples

    def _images(self, pixels: list[torch.Tensor]) -> Images:
        return normalise([to_unit(each, self.device) for each in pixels], self.preprocessing)

    def patches(self) -> Images:
        """One batch without padding: a random part of each image that is not unusually small."""
        rng, sizes = np.random.default_rng(self.seed), np.array([sample.size for sample in self.samples])
        size = np.minimum(sorted(sizes, key=np.min)[len(sizes) // 2], _LARGEST_PATCH)
        patches = []
        for sample in self.samples:
            if (sample.size >= size).all():
                top, left = rng.integers(0, sample.size - size, endpoint=True)
                patches.append(sample.pixels[:, top : top + size[0], left : left + size[1]])
        return self._images(patches)

    @torch.no_grad()
    def look(self, detector: Detector, look: Look, faintest: float = FAINT) -> list[Found]:
        """One for each of `samples`."""
        pixels = [sample.pixels for sample in self.samples]
        return in_batches(lambda x: look_at(detector, x, [look], faintest)[0], pixels, self.preprocessing, self.device)
