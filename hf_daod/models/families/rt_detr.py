"""RT-DETR, RT-DETRv2 and D-FINE: a convolutional encoder, whose best cells become the queries."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.d_fine.modeling_d_fine import weighting_function

from hf_daod.core.structures import Edges, Predictions
from hf_daod.models.detector import Part
from hf_daod.models.families.fixed_size import FixedSize


class RtDetr(FixedSize):
    title = "RT-DETR"
    citation = "Zhao et al. DETRs Beat YOLOs on Real-time Object Detection. CVPR 2024."
    processor = "RTDetrImageProcessor"
    learning_rate = 5e-5  # half of the published rate, which is for larger batches
    reads_mask = False
    padding = "visible"

    def __init__(self, stock: Any, *options: Any, **named: Any) -> None:
        super().__init__(stock, *options, **named)
        channels = stock.model.backbone.intermediate_channel_sizes
        self.levels, self.backbone_channels = len(channels), channels[-1]
        self.encoded_channels = stock.config.encoder_hidden_dim
        stock.config.anchor_image_size = None  # the same anchors, at any size

    def parts(self) -> dict[Part, Iterable[nn.Module]]:
        model = self.stock.model
        return super().parts() | {"projections": [model.encoder_input_proj, model.decoder_input_proj]}

    def class_heads(self) -> list[Any]:
        model = self.stock.model
        return [model.enc_score_head, *model.decoder.class_embed, *getattr(self.stock, "class_embed", [])]

    @torch.no_grad()
    def _replace_rows(self, old_rows: Sequence[int | None]) -> None:
        super()._replace_rows(old_rows)
        # Only the stock model's own training reads this, but the export must have it in the right shape.
        if (old := getattr(self.stock.model, "denoising_class_embed", None)) is not None:
            fresh = nn.Embedding(len(old_rows) + 1, self.width, padding_idx=len(old_rows))
            for row, kept in enumerate(old_rows):
                if kept is not None:
                    fresh.weight[row] = old.weight[kept]
            self.stock.model.denoising_class_embed = fresh

    @property
    def _strides(self) -> list[int]:
        return list(self.stock.config.feat_strides)

    @property
    def _side_step(self) -> int:
        return max(self._strides)

    def _encoded(self, output: Any, last_map: Tensor) -> Sequence[Tensor]:
        return output.last_hidden_state

    def _predictions(self, output: Any) -> Predictions:
        """The encoder's proposals count as a first layer: they learn by the same loss."""
        logits = torch.cat([output.enc_topk_logits[None], output.intermediate_logits.transpose(0, 1)])
        boxes = torch.cat([output.enc_topk_bboxes[None], output.intermediate_reference_points.transpose(0, 1)])
        return Predictions(logits, boxes, class_term="varifocal")

    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Predictions, Tensor]:
        output = self.stock.model(pixels)
        return self._predictions(output), output.last_hidden_state


class RtDetrV2(RtDetr):
    title = "RT-DETRv2"
    citation = (
        "Lv et al. RT-DETRv2: Improved Baseline with Bag-of-Freebies for Real-Time Detection Transformer. "
        "arXiv:2407.17140."
    )


class DFine(RtDetr):
    title = "D-FINE"
    citation = (
        "Peng et al. D-FINE: Redefine Regression Task in DETRs as Fine-grained Distribution Refinement. ICLR 2025."
    )

    def __init__(self, stock: Any, *options: Any, **named: Any) -> None:
        super().__init__(stock, *options, **named)
        decoder = stock.model.decoder
        for constant in (decoder.up, decoder.reg_scale):
            constant.requires_grad_(False)
        # By how much of its reference box's side each bin moves an edge outwards.
        moves = weighting_function(decoder.max_num_bins, decoder.up, decoder.reg_scale) / decoder.reg_scale.abs()
        self.bins = nn.Buffer(moves, persistent=False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.stock.model.decoder.training = True  # this flag alone only makes it give every layer's predictions
        return self

    def _predictions(self, output: Any) -> Predictions:
        """The first decoder layer predicts twice: a plain box, and then its edges, which the others refine."""
        layers = self.stock.model.decoder.eval_idx + 1  # those behind only teach the others
        every = super()._predictions(output)
        edges = Edges(
            output.intermediate_predicted_corners.transpose(0, 1)[:layers].unflatten(-1, (4, -1)),
            output.initial_reference_points[:, 0],
            self.bins,
        )
        centres, sides = every.boxes[: 2 + layers].chunk(2, -1)
        boxes = torch.cat([centres, F.relu(sides)], -1)  # opposite edges can cross
        return replace(every, logits=every.logits[: 2 + layers], boxes=boxes, edges=edges)
