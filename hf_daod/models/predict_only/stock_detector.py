"""Any transformers detector that can't be trained here, through its own processor and post-processing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_daod.core.records import CONFIDENT, Detections
from hf_daod.core.structures import Size
from hf_daod.models.parts.class_heads import first_rows
from hf_daod.models.preprocessing import PAPER_SIZE, Preprocessing

# By model type: the title, and the score from which a box counts as an object.
_KNOWN = {
    "yolos": ("YOLOS", 0.7),  # a softmax, as DETR's
    "table-transformer": ("Table Transformer", 0.7),
    "deimv2": ("DEIMv2", 0.4),  # the box's expected IoU, as D-FINE's
    "owlvit": ("OWL-ViT", 0.1),  # a likeness of patch and text, which stays low
    "owlv2": ("OWLv2", 0.2),
    "grounding-dino": ("Grounding DINO", CONFIDENT),
    "mm-grounding-dino": ("MM Grounding DINO", CONFIDENT),
    "omdet-turbo": ("OmDet-Turbo", CONFIDENT),
}
# Their boxes are relative to the image. The others ignore a pixel mask, so theirs are relative to the padded canvas.
_READ_THE_MASK = ("table-transformer", "grounding-dino", "mm-grounding-dino")


@dataclass(frozen=True)
class Prepared:
    """One image as the processor gives it."""

    pixels: Tensor  # (3, height, width) float32
    mask: Tensor  # (height, width): 1 on the image, 0 on padding
    extent: tuple[float, float]  # the height and width that a relative box refers to, in the original's pixels


def title_of(model_type: str) -> str:
    return _KNOWN[model_type][0] if model_type in _KNOWN else model_type


class StockDetector:
    """For inference only."""

    def __init__(self, stock: Any, image_processor: Any, classes: Sequence[str]) -> None:
        self.stock, self.image_processor, self.classes = stock, image_processor, tuple(classes)
        self._model_type: str = stock.config.model_type
        self.title = title_of(self._model_type)
        usual = _KNOWN[self._model_type][1] if self._model_type in _KNOWN else CONFIDENT
        self.threshold: float = getattr(stock.config, "detection_threshold", usual)

    @property
    def device(self) -> torch.device:
        return self.stock.device

    @property
    def preprocessing(self) -> Preprocessing:
        """Only says how large images become. The processor does the work."""
        size = {key: value for key, value in dict(self.image_processor.size or {}).items() if value}
        if self._model_type == "owlv2" and self.image_processor.do_pad:  # to a square, before it resizes
            return Preprocessing({"max_height": size["height"], "max_width": size["width"]})
        return Preprocessing(size if len(size) == 2 else PAPER_SIZE | size)

    def prepare(self, pixels: Tensor) -> Prepared:
        """From (3, height, width) uint8. Alone, since the processor would pad a batch to its largest image."""
        inputs = self.image_processor([pixels], input_data_format="channels_first", return_tensors="pt")
        canvas = inputs["pixel_values"][0]
        mask = inputs["pixel_mask"][0] if "pixel_mask" in inputs else torch.ones(canvas.shape[1:], dtype=torch.long)
        return Prepared(canvas, mask, self._extent((pixels.shape[1], pixels.shape[2]), mask))

    def _extent(self, size: Size, mask: Tensor) -> tuple[float, float]:
        if self._model_type in _READ_THE_MASK:
            return size
        return size[0] * mask.shape[0] / int(mask[:, 0].sum()), size[1] * mask.shape[1] / int(mask[0].sum())

    @torch.no_grad()
    def detect(self, images: Sequence[Prepared]) -> list[Detections]:
        """All that the model proposes, in any order and in the originals' pixels. The canvases have one size."""
        inputs = {"pixel_values": torch.stack([image.pixels for image in images]).to(self.device)}
        if self._model_type in _READ_THE_MASK:
            inputs["pixel_mask"] = torch.stack([image.mask for image in images]).to(self.device)
        found = self._found(inputs, torch.tensor([image.extent for image in images], device=self.device))
        columns = ([each[key].cpu().numpy() for key in ("boxes", "labels", "scores")] for each in found)
        return [Detections(boxes, self._label_of(rows), scores) for boxes, rows, scores in columns]

    def _label_of(self, rows: np.ndarray) -> np.ndarray:
        """Rows of the class head that share a name are one class."""
        return np.array(first_rows(self.stock.config))[rows]

    def _found(self, inputs: dict[str, Tensor], extents: Tensor) -> list[dict[str, Tensor]]:
        """Each image's boxes, labels and scores. `extents` is (images, 2)."""
        output = self.stock(**inputs)
        return self.image_processor.post_process_object_detection(output, threshold=0, target_sizes=extents)
