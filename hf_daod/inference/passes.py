"""Passes of frozen models over a run's resized images: shared among the processes, saved, and never made twice."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from hf_daod.core.records import Detections
from hf_daod.core.structures import Size
from hf_daod.inference.predictor import in_batches
from hf_daod.inference.tta import Augmentation, detect_augmented
from hf_daod.models.detector import Detector
from hf_daod.models.foundation import FoundationModel
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.shared_work import Job, SharedWork

T = TypeVar("T")
Tensors = Mapping[str, Tensor]


def image_key(pixels: Tensor) -> str:
    """By content, so that names, copies and edits of the data don't matter."""
    return xxhash.xxh3_64_hexdigest(pixels.permute(1, 2, 0).contiguous().numpy().data, seed=pixels.shape[1])


def weights_key(model: nn.Module) -> str:
    """From the sums of each row's bits, which no order of adding can change."""
    weights = (t.view(torch.int32) for t in model.state_dict().values() if t.dtype == torch.float32)
    sums = [t.sum(tuple(range(1, t.dim()))) if t.dim() > 1 else t.long().flatten() for t in weights]
    return xxhash.xxh3_64_hexdigest(torch.cat(sums).cpu().numpy().data)


def _as_bytes(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in tensors.items()})


@dataclass(frozen=True)
class Passes:
    """Without `work`, this process makes them alone and keeps nothing."""

    bf16: bool = False
    work: SharedWork | None = None
    title: str = "Detecting"  # for the user

    def titled(self, title: str) -> "Passes":
        return replace(self, title=title)

    def precision(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def detect(
        self, detector: Detector, pixels: Sequence[Tensor], preprocessing: Preprocessing, view: Augmentation
    ) -> list[Detections]:
        """Every query's best class on each uint8 image, with relative boxes."""

        def work(batch: Sequence[Tensor]) -> list[Detections]:
            with self.precision(detector.device):
                detect = partial(detect_augmented, detector, augmentation=view)
                return in_batches(detect, batch, preprocessing, detector.device, view.scale)

        if self.work is None:
            return work(pixels)
        name = f"view {view} by {weights_key(detector)}, {preprocessing}, bf16 {self.bf16}"
        title = self.title + f", at {view.scale:.3g} times the size" * (view.scale != 1) + ", mirrored" * view.mirrored
        job = Job[Tensor](name, lambda batch: map(Detections.to_bytes, work(batch)), title)
        return list(
            map(Detections.from_bytes, self.work.results(job, ((image_key(p), p) for p in pixels), len(pixels)))
        )

    def tensors(
        self, name: str, work: Callable[[T], Tensors], items: Sequence[tuple[str, T]], batch_size: int = 1
    ) -> Iterable[Tensors]:
        """`work`'s result for each key and item. The name and the key must tell all that it depends on."""
        if self.work is None:
            return (work(item) for _, item in items)
        job = Job[T](
            f"{name}, bf16 {self.bf16}", lambda batch: (_as_bytes(work(item)) for item in batch), self.title, batch_size
        )
        return map(safetensors.torch.load, self.work.results(job, items, len(items)))

    def tokens(self, backbone: FoundationModel, pixels: Sequence[Tensor], grid: Size) -> list[Tensor]:
        def work(image: Tensor) -> Tensors:
            with self.precision(backbone.device):
                return {"tokens": backbone.tokens(image, grid)}

        if self.work is None:  # which spares hashing the weights for every batch
            return [work(image)["tokens"] for image in pixels]
        items = [(image_key(image), image) for image in pixels]
        return [
            each["tokens"]
            for each in self.tensors(
                f"tokens at {grid} and {backbone.layers} by {weights_key(backbone.model)}", work, items, 8
            )
        ]
