"""The detector: a stock transformers model, run through our own forward pass.

The stock model owns every weight, so saving it gives a stock folder. `hf_daod.models` is the only package that
knows its insides.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.models.deformable_detr.modeling_deformable_detr import inverse_sigmoid

from hf_daod.core.records import CONFIDENT
from hf_daod.core.structures import Images, Predictions, Size
from hf_daod.models import backbone
from hf_daod.models.geometry import Geometry, geometry_of, positions_of
from hf_daod.models.layers import Memory, decoder_layer, encoder_layer
from hf_daod.models.products import dense
from hf_daod_kernels import Backend

Part = Literal["backbone", "projections", "encoder", "decoder", "other"]


@dataclass(frozen=True)
class Execution:
    """Choices that change speed and memory, and the numbers only by rounding."""

    attention: Backend = "auto"
    compile: bool = False
    activation_checkpointing: bool = False


@dataclass(frozen=True)
class Stem:
    """The frozen stem's output. It is the same for a student and its copies, so a view needs it once."""

    maps: Tensor
    canvas: Size
    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class Features:
    """The encoder's input."""

    last_map: Tensor  # (images, channels, height, width): the backbone's coarsest map
    last_level: int  # the level that was projected from it
    tokens: Tensor  # (images, tokens, width)
    positions: Tensor  # (images or 1, tokens, width)
    geometry: Geometry


@dataclass(frozen=True)
class Output:
    predictions: Predictions
    features: Features
    memory: Memory  # the encoder's output
    queries: Tensor  # (images, queries, width): the last decoder layer's output


_compiled = cache(torch.compile)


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


class Detector(nn.Module):
    """`from_scratch` is for a backbone without pretrained weights: all of it trains, with live batch norm."""

    def __init__(
        self, stock: Any, dropout: float = 0.0, from_scratch: bool = False, execution: Execution = Execution()
    ) -> None:
        super().__init__()
        self.stock, self.dropout, self.from_scratch, self.execution = stock, dropout, from_scratch, execution
        self.width: int = stock.config.d_model
        self.levels: int = stock.config.num_feature_levels
        self.backbone_channels: int = stock.model.backbone.intermediate_channel_sizes[-1]
        network = stock.model.backbone.model
        stock.requires_grad_(True)
        if from_scratch:
            backbone.thaw_norms(network)
        else:
            backbone.freeze_stem(network)
        self._stem_names = [] if from_scratch else backbone.stem_names(network)
        for module in stock.modules():
            if isinstance(module, nn.Conv2d) and module.kernel_size != (1, 1):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def classes(self) -> tuple[str, ...]:
        names = self.stock.config.id2label
        return tuple(names[i] for i in range(len(names)))

    @property
    def threshold(self) -> float:
        """The score above which a detection counts as an object. A run records the one that suits its export."""
        return getattr(self.stock.config, "detection_threshold", CONFIDENT)

    @threshold.setter
    def threshold(self, value: float) -> None:
        self.stock.config.detection_threshold = value

    @property
    def device(self) -> torch.device:
        return self.stock.model.level_embed.device

    def train(self, mode: bool = True) -> "Detector":
        """Only the backbone runs through its own `forward`. The stock model's `train` would look for Hub kernels."""
        self.training = mode
        self.stock.model.backbone.train(mode)
        return self

    def frozen_copy(self) -> "Detector":
        return copy.deepcopy(self).requires_grad_(False).eval()

    def with_norms_of(self, images: Images, stem_only: bool) -> "Detector":
        """A frozen copy whose backbone normalises by these images' statistics. They must have no padding."""
        measured = self.frozen_copy()
        backbone.measure_norms(measured.stock.model.backbone.model, images.pixels, stem_only)
        return measured

    def names_in(self, *parts: Part) -> list[str]:
        """The names of the trained parameters in these parts, or in all. A shared head is named once."""
        model = self.stock.model
        owners: dict[Part, nn.Module] = {
            "backbone": model.backbone,
            "projections": model.input_proj,
            "encoder": model.encoder,
            "decoder": model.decoder.layers,
        }
        part_of = {id(p): part for part, module in owners.items() for p in module.parameters()}
        return [
            name
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and (not parts or part_of.get(id(parameter), "other") in parts)
        ]

    def slow_parameters(self) -> list[nn.Parameter]:
        """What trains at a lower rate: a pretrained backbone, and the layers that place sampling points."""
        model = self.stock.model
        modules = [module.sampling_offsets for module in model.modules() if hasattr(module, "sampling_offsets")]
        modules += [] if self.stock.config.two_stage else [model.reference_points]
        modules += [] if self.from_scratch else [model.backbone]
        return [parameter for module in modules for parameter in module.parameters()]

    def layer_runner(self, layer: Callable[..., Any]) -> Callable[..., Any]:
        """A layer function, compiled or recomputed in the backward pass if that was asked for."""
        live_norms = self.from_scratch and layer is backbone.residual_block  # recomputing would count a batch twice
        layer = _compiled(layer) if self.execution.compile else layer
        if self.execution.activation_checkpointing and torch.is_grad_enabled() and not live_norms:
            return partial(checkpoint, layer, use_reentrant=False)
        return layer

    @property
    def active_dropout(self) -> float:
        return self.dropout if self.training else 0.0

    @torch.no_grad()
    def stem(self, images: Images) -> Stem:
        network, run_block = self.stock.model.backbone.model, self.layer_runner(backbone.residual_block)
        maps = backbone.run_stem(network, self._stem_names, images.pixels, run_block)
        return Stem(maps, (images.pixels.shape[2], images.pixels.shape[3]), images.sizes)

    def extract(self, images: Images | Stem) -> Features:
        model = self.stock.model
        stem = images if isinstance(images, Stem) else self.stem(images)
        run_block = self.layer_runner(backbone.residual_block)
        maps = backbone.run_stages(model.backbone.model, self._stem_names, stem.maps, run_block)
        levels: list[Tensor] = []
        for level, (convolution, norm) in enumerate(model.input_proj):
            source = maps[min(level, len(maps) - 1)] if level <= len(maps) else levels[-1]
            # The module refuses a single value a group, which a narrow detector has on a 1 x 1 map.
            projected = dense(convolution, source).float()
            levels.append(torch.group_norm(projected, norm.num_groups, norm.weight, norm.bias, norm.eps))
        shapes = tuple((level.shape[2], level.shape[3]) for level in levels)
        geometry = geometry_of(stem.canvas, stem.sizes, shapes, stem.maps.device)
        tokens = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)
        return Features(maps[-1], len(maps) - 1, tokens, positions_of(model, geometry), geometry)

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

    def decode(self, features: Features, memory: Memory) -> Output:
        stock, model, proposals = self.stock, self.stock.model, None
        if stock.config.two_stage:
            embeddings, references, proposals = self._propose(memory)
        else:
            embeddings = model.query_position_embeddings.weight[None]
            references = full_precision(model.reference_points, embeddings[..., : self.width]).sigmoid()
        positions, x = embeddings.expand(len(memory.tokens), -1, -1).chunk(2, -1)
        run, states, boxes = self.layer_runner(decoder_layer), [], []
        for index, layer in enumerate(model.decoder.layers):
            ratios = features.geometry.ratios.repeat(1, 1, references.shape[-1] // 2)
            on_levels = references[:, :, None] * ratios[:, None]
            x = run(layer, x, positions, on_levels, memory, self.active_dropout, self.execution.attention)
            states.append(x)
            boxes.append(_box_head(stock.bbox_embed[index], x, inverse_sigmoid(references)).sigmoid())
            if stock.config.with_box_refine:
                references = boxes[-1].detach()
        logits = [full_precision(head, state) for head, state in zip(stock.class_embed, states, strict=False)]
        return Output(Predictions(torch.stack(logits), torch.stack(boxes), proposals), features, memory, x)

    def forward(self, images: Images | Stem) -> Output:
        features = self.extract(images)
        return self.decode(features, self.encode(features))

    def predict(self, images: Images | Stem) -> Predictions:
        return self(images).predictions
