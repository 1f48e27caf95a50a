"""What the student sees of a target batch, and the pseudo-labels to go with it."""

from dataclasses import dataclass

import numpy as np

from hf_daod.batches.mosaic import Mosaic, as_mosaics
from hf_daod.core.records import Detections
from hf_daod.core.structures import Images, TargetBatch, Targets


@dataclass(frozen=True)
class Teaching:
    batch: TargetBatch
    found: list[Detections]  # relative to the weak view
    mosaics: list[Mosaic]  # one an image, or none

    @classmethod
    def of(cls, batch: TargetBatch, found: list[Detections], on_mosaics: bool) -> "Teaching":
        mosaics = map(Mosaic.draw, batch.weak.sizes, found, map(np.random.default_rng, batch.seeds))
        return cls(batch, found, list(mosaics) if on_mosaics else [])

    @property
    def strong(self) -> Images:
        """Mosaics keep their colours. With those changed too, a rare class of small objects was learnt less well."""
        return as_mosaics(self.batch.weak, self.mosaics) if self.mosaics else self.batch.strong

    @property
    def masked(self) -> Images | None:
        masked = self.batch.masked
        return as_mosaics(masked, self.mosaics) if masked and self.mosaics else masked

    def targets(self, found: list[Detections] | None = None) -> Targets:
        """The pseudo-labels, or other boxes on the weak view, where the student sees them. On the host."""
        found = self.found if found is None else found
        return Targets.of(list(map(Mosaic.objects, self.mosaics, found)) if self.mosaics else found)
