"""DETR, Conditional DETR and DAB-DETR: dense attention on the backbone's last map."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_daod.core.structures import Predictions
from hf_daod.models.detector import Part
from hf_daod.models.families.stock_pass import StockPass
from hf_daod.models.fast.dense_attention import use_own_attention
from hf_daod.models.parts.class_heads import replace_rows

_REFERENCE_LIMIT = 1e-5  # how near transformers lets a reference come to 0 and 1 before it takes its logit


class _DenseDetr(StockPass):
    learning_rate = 2e-5  # the published 1e-4 is for a batch of 64. Taught at that rate, DETR bred duplicates.
    has_deformable_attention = False

    def __init__(self, stock: Any, *options: Any, **named: Any) -> None:
        super().__init__(stock, *options, **named)
        use_own_attention(stock)
        self.levels, self.encoded_channels = 1, self.width
        self.backbone_channels = stock.model.input_projection.in_channels

    def parts(self) -> dict[Part, Iterable[nn.Module]]:
        return super().parts() | {"projections": [self.stock.model.input_projection]}

    def _under_autocast(self) -> list[nn.Module]:
        return [self.stock.model.input_projection, *self.stock.model.decoder.layers]

    def class_heads(self) -> list[Any]:
        return [self.stock.class_labels_classifier]

    def _encoded(self, output: Any, last_map: Tensor) -> Sequence[Tensor]:
        return [output.last_hidden_state.transpose(1, 2).unflatten(2, last_map.shape[2:])]

    def _states(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Any]:
        """(layers, images, queries, width), and the stock output.

        Turning on the config's `auxiliary_loss` would give them too, but it changes what the layers read.
        """
        output = self.stock.model(pixels, mask, output_hidden_states=True)
        earlier = map(self.stock.model.decoder.layernorm, output.decoder_hidden_states[1:-1])
        return torch.stack([*earlier, output.last_hidden_state]), output

    def _around(self, states: Tensor, references: Tensor) -> tuple[Predictions, Tensor]:
        """With sigmoid scores, and boxes relative to reference points or boxes."""
        anchors = F.pad(references.logit(_REFERENCE_LIMIT), (0, 4 - references.shape[-1]))
        boxes = (self.stock.bbox_predictor(states) + anchors).sigmoid()
        return Predictions(self.class_heads()[0](states), boxes), states[-1]


class Detr(_DenseDetr):
    title = "DETR"
    citation = "Carion et al. End-to-End Object Detection with Transformers. ECCV 2020."
    processor = "DetrImageProcessor"
    default_threshold = 0.7  # its right boxes mostly lie above 0.9

    def _replace_rows(self, old_rows: Sequence[int | None]) -> None:
        replace_rows(self.class_heads(), [*old_rows, -1])  # the last is "no object"

    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Predictions, Tensor]:
        states, _ = self._states(pixels, mask)
        boxes = self.stock.bbox_predictor(states).sigmoid()
        return Predictions.from_softmax(self.stock.class_labels_classifier(states), boxes), states[-1]


class ConditionalDetr(_DenseDetr):
    title = "Conditional DETR"
    citation = "Meng et al. Conditional DETR for Fast Training Convergence. ICCV 2021."
    processor = "ConditionalDetrImageProcessor"

    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Predictions, Tensor]:
        states, output = self._states(pixels, mask)
        return self._around(states, output.reference_points.transpose(0, 1))


class DabDetr(_DenseDetr):
    title = "DAB-DETR"
    citation = "Liu et al. DAB-DETR: Dynamic Anchor Boxes are Better Queries for DETR. ICLR 2022."
    processor = "ConditionalDetrImageProcessor"

    @property
    def network(self) -> Any:
        return self.stock.model.backbone.conv_encoder.model

    def class_heads(self) -> list[Any]:
        return [self.stock.class_embed]

    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Predictions, Tensor]:
        output = self.stock.model(pixels, mask, return_dict=True)
        return self._around(output.intermediate_hidden_states, output.reference_points)
