"""Deformable DETR, the papers' detector, through our own forward pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.models.deformable_detr.modeling_deformable_detr import inverse_sigmoid

from hf_daod.core.structures import Images, Predictions, Size, Stem
from hf_daod.models.detector import Detector, FeatureMap, Output, Part
from hf_daod.models.fast.cpu_operators import working_type
from hf_daod.models.fast.products import dense
from hf_daod.models.parts import backbone
from hf_daod.models.parts.class_heads import replace_rows
from hf_daod.models.parts.geometry import Geometry, geometry_of, positions_of
from hf_daod.models.parts.layers import Memory, decoder_layer, encoder_layer


@dataclass(frozen=True)
class Features:
    """The encoder's input."""

    last_map: Tensor  # (images, channels, height, width): the backbone's coarsest map
    last_level: int  # the level that was projected from it
    tokens: Tensor  # (images, tokens, width)
    positions: Tensor  # (images or 1, tokens, width)
    geometry: Geometry
    canvas: Size
    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class DeformableOutput(Output):
    features: Features


def _box_head(head: Any, x: Tensor, references: Tensor) -> Tensor:
    """Boxes before the sigmoid. `references`, also before it, are points or whole boxes."""
    with torch.autocast(x.device.type, enabled=False):
        for layer in head.layers:
            x = dense(layer, x.float(), relu=layer is not head.layers[-1])
    return x + nn.functional.pad(references, (0, 4 - references.shape[-1]))


def full_precision(layer: Any, x: Tensor) -> Tensor:
    """A linear layer outside autocast: bf16 would move boxes and reference points by several pixels."""
    with torch.autocast(x.device.type, enabled=False):
        return dense(layer, x.float())


def _by_layer(apply: Callable[[Any, Tensor], Tensor], heads: Any, states: Tensor) -> Tensor:
    """Each layer's head on its states, in one go if they share their weights."""
    if len({tuple(map(id, head.parameters())) for head in heads}) == 1:
        return apply(heads[0], states)
    return torch.stack(list(map(apply, heads, states)))


class DeformableDetr(Detector):
    title = "Deformable DETR"
    citation = "Zhu et al. Deformable DETR: Deformable Transformers for End-to-End Object Detection. ICLR 2021."
    processor = "DeformableDetrImageProcessor"
    learning_rate = 2e-4
    has_masked_encoder = True

    def __init__(self, stock: Any, *options: Any, **named: Any) -> None:
        super().__init__(stock, *options, **named)
        self.levels, self.encoded_channels = stock.config.num_feature_levels, self.width
        self.backbone_channels = stock.model.backbone.intermediate_channel_sizes[-1]
        self._stem_names = [] if self.from_scratch else backbone.stem_names(self.network)

    def parts(self) -> dict[Part, Iterable[nn.Module]]:
        return super().parts() | {"projections": self.stock.model.input_proj}

    def class_heads(self) -> list[Any]:
        return [*self.stock.class_embed, *(self.stock.model.decoder.class_embed or [])]

    def _replace_rows(self, old_rows: Sequence[int | None]) -> None:
        # A two-stage detector ranks its proposals by row 0 of its last head, whatever the classes.
        ranking = self.stock.class_embed[-1].weight if self.stock.config.two_stage else None
        heads = self.class_heads()
        replace_rows([head for head in heads if head.weight is not ranking], old_rows)
        replace_rows([head for head in heads if head.weight is ranking], [0] + [None] * (len(old_rows) - 1))

    def slow_parameters(self) -> list[nn.Parameter]:
        points = [] if self.stock.config.two_stage else self.stock.model.reference_points.parameters()
        return [*super().slow_parameters(), *points]

    def train(self, mode: bool = True) -> Self:
        """Only the backbone runs through its own `forward`. The stock model's `train` would look for Hub kernels."""
        self.training = mode
        self.stock.model.backbone.train(mode)
        return self

    @property
    def active_dropout(self) -> float:
        return self.dropout if self.training else 0.0

    @torch.no_grad()
    def stem(self, images: Images) -> Stem:
        run_block = self.layer_runner(backbone.residual_block, has_norms=True)
        pixels = self._on_canvas(images.pixels)
        maps = backbone.run_stem(self.network, self._stem_names, pixels, run_block)
        return Stem(maps, (pixels.shape[2], pixels.shape[3]), images.sizes)

    def extract(self, images: Images | Stem) -> Features:
        model = self.stock.model
        stem = images if isinstance(images, Stem) else self.stem(images)
        run_block = self.layer_runner(backbone.residual_block, has_norms=True)
        maps = backbone.run_stages(self.network, self._stem_names, stem.maps, run_block)
        levels: list[Tensor] = []
        for level, (convolution, norm) in enumerate(model.input_proj):
            source = maps[min(level, len(maps) - 1)] if level <= len(maps) else levels[-1]
            # The module refuses a single value a group, which a narrow detector has on a 1 x 1 map.
            projected = dense(convolution, source).float()
            levels.append(torch.group_norm(projected, norm.num_groups, norm.weight, norm.bias, norm.eps))
        shapes = tuple((level.shape[2], level.shape[3]) for level in levels)
        visible = (stem.canvas,) * len(stem.sizes) if self.padding == "visible" else stem.sizes
        geometry = geometry_of(stem.canvas, visible, shapes, stem.maps.device)
        tokens = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)
        return Features(
            maps[-1], len(maps) - 1, tokens, positions_of(model, geometry), geometry, stem.canvas, stem.sizes
        )

    def encode(self, features: Features, visible: Tensor | None = None) -> Memory:
        """Run the encoder. With `visible`, (images, tokens) on the host, the other tokens are left out altogether."""
        geometry, positions = features.geometry, features.positions
        memory, references = Memory(features.tokens, geometry.shapes, geometry.valid), geometry.references
        if visible is not None:
            # Each image's visible cells first; hidden ones fill the row up to the longest, and read as zero.
            cells = (~visible).argsort(dim=1, stable=True)[:, : max(1, int(visible.sum(1).max()))]
            valid, cells = (t.to(self.device, non_blocking=True) for t in (visible.gather(1, cells), cells))
            rows = torch.arange(len(cells), device=self.device)[:, None]
            tokens, positions, references = (
                t.expand(len(cells), *t.shape[1:])[rows, cells] for t in (features.tokens, positions, references)
            )
            valid = valid if geometry.valid is None else valid & geometry.valid.gather(1, cells)
            memory = Memory(tokens, geometry.shapes, valid, cells)
        run = self.layer_runner(encoder_layer)
        for layer in self.stock.model.encoder.layers:
            memory = run(layer, memory, positions, references, self.active_dropout, self.execution.attention)
        return memory

    def _propose(self, memory: Memory) -> tuple[Tensor, Tensor, Predictions]:
        """A two-stage detector's query embeddings and reference boxes, and the proposals behind them."""
        model, tokens = self.stock.model, memory.tokens
        padding = tokens.new_zeros(tokens.shape[:2], dtype=torch.bool) if memory.valid is None else ~memory.valid
        with torch.autocast(tokens.device.type, enabled=False):
            embedded, anchors = model.gen_encoder_output_proposals(tokens.float(), padding, memory.shapes)
            logits = model.decoder.class_embed[-1](embedded)
            boxes = _box_head(model.decoder.bbox_embed[-1], embedded, anchors)
            best = logits[..., 0].topk(min(self.stock.config.two_stage_num_proposals, logits.shape[1])).indices
            chosen = boxes.detach().take_along_dim(best[..., None], 1)
            embeddings = model.pos_trans_norm(model.pos_trans(model.get_proposal_pos_embed(chosen)))
        return embeddings, chosen.sigmoid(), Predictions(logits[None], boxes.sigmoid()[None])

    def decode(self, features: Features, memory: Memory) -> DeformableOutput:
        stock, model, proposals = self.stock, self.stock.model, None
        if stock.config.two_stage:
            embeddings, references, proposals = self._propose(memory)
        else:
            embeddings = model.query_position_embeddings.weight[None]
            references = full_precision(model.reference_points, embeddings[..., : self.width]).sigmoid()
        positions, x = embeddings.expand(len(memory.tokens), -1, -1).chunk(2, -1)
        memory, encoded = (
            replace(memory, tokens=memory.tokens.to(working_type(x))),
            memory.tokens,
        )  # once for all layers
        run, states, refined = self.layer_runner(decoder_layer), [], []
        ratios = features.geometry.ratios.repeat(1, 1, references.shape[-1] // 2)[:, None]
        on_levels = references[:, :, None] * ratios
        for index, layer in enumerate(model.decoder.layers):
            x = run(layer, x, positions, on_levels, memory, self.active_dropout, self.execution.attention)
            states.append(x)
            if stock.config.with_box_refine:
                refined.append(_box_head(stock.bbox_embed[index], x, inverse_sigmoid(references)).sigmoid())
                references = refined[-1].detach()
                on_levels = references[:, :, None] * features.geometry.ratios.repeat(1, 1, 2)[:, None]
        stacked = torch.stack(states)
        logits = _by_layer(full_precision, stock.class_embed, stacked)
        if refined:
            boxes = torch.stack(refined)
        else:
            boxes = _by_layer(partial(_box_head, references=inverse_sigmoid(references)), stock.bbox_embed, stacked)
            boxes = boxes.sigmoid()
        geometry = features.geometry
        masks = [None if geometry.valid is None else mask for mask in geometry.masks]
        return DeformableOutput(
            self._by_class_and_image(Predictions(logits, boxes, proposals), features.canvas, features.sizes),
            FeatureMap(features.last_map, masks[features.last_level]),
            list(map(FeatureMap, geometry.split(encoded), masks)),
            x,
            features,
        )

    def forward(self, images: Images | Stem) -> DeformableOutput:
        features = self.extract(images)
        return self.decode(features, self.encode(features))
