"""RF-DETR and LW-DETR: a windowed vision transformer, a projector in place of an encoder, and a shallow decoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.rf_detr.modeling_rf_detr import refine_bboxes

from hf_daod.core.structures import Predictions
from hf_daod.models.families.fixed_size import FixedSize


class RfDetr(FixedSize):
    title = "RF-DETR"
    citation = "Robinson et al. RF-DETR: Neural Architecture Search for Real-Time Detection Transformers. 2025."
    processor = "RfDetrImageProcessor"
    learning_rate = 5e-5  # half of the published rate, which is for larger batches

    def __init__(self, stock: Any, *options: Any, **named: Any) -> None:
        super().__init__(stock, *options, **named)
        self.levels, self.encoded_channels = len(self._strides), self.width
        self.backbone_channels = self.network.config.hidden_size

    @property
    def network(self) -> Any:
        return self.stock.model.backbone.backbone

    def class_heads(self) -> list[Any]:
        return [self.stock.class_embed, *self.stock.model.enc_out_class_embed]

    @property
    def _strides(self) -> list[int]:
        return [self.network.config.patch_size]

    @property
    def _side_step(self) -> int:
        return self.network.config.patch_size * self.network.config.num_windows

    def _encoder(self) -> nn.Module:
        return self.stock.model.backbone.projector

    def _encoded(self, output: Any, last_map: Tensor) -> Sequence[Tensor]:
        return [output]

    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Predictions, Tensor]:
        """The proposals count as a first layer: they learn by the same loss."""
        stock = self.stock
        output = stock.model(pixels, mask)
        states = output.intermediate_hidden_states
        logits = [stock.model.enc_out_class_embed[0](output.enc_outputs_class)[None], stock.class_embed(states)]
        refined = refine_bboxes(output.init_reference_points, stock.bbox_embed(states))
        boxes = torch.cat([output.enc_outputs_coord_logits[None], refined])
        return Predictions(torch.cat(logits), boxes, class_term="iou_aware"), states[-1]


class LwDetr(RfDetr):
    title = "LW-DETR"
    citation = "Chen et al. LW-DETR: A Transformer Replacement to YOLO for Real-Time Detection. arXiv:2406.03459."
    processor = "DeformableDetrImageProcessor"

    @property
    def _strides(self) -> list[int]:
        return [round(self.network.config.patch_size / scale) for scale in self.stock.config.projector_scale_factors]

    @property
    def _side_step(self) -> int:
        return self.network.config.patch_size * self.network.config.num_windows_side

    def _encoded(self, output: Any, last_map: Tensor) -> Sequence[Tensor]:
        return output
