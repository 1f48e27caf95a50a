"""The seam between methods and detectors. Each family in `families/` fills it in.

A stock transformers model owns every weight, so saving it gives a stock folder. `hf_daod.models` is the only package
that knows its insides.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar, Literal, Self, get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import register_dataclass
from torch.utils.checkpoint import checkpoint

from hf_daod.core.errors import UserError
from hf_daod.core.records import CONFIDENT
from hf_daod.core.structures import Edges, Images, Predictions, Size, Stem
from hf_daod.models.fast.cuda_graphs import replayed
from hf_daod.models.parts import backbone, norms
from hf_daod.models.parts.class_heads import best_of_each_class, class_names, first_rows, label_fields, replace_rows
from hf_daod.models.preprocessing import Preprocessing, size_rule
from hf_daod_kernels import Backend

Part = Literal["backbone", "projections", "encoder", "decoder", "other"]
# How a model learnt a canvas of fixed size. "excluded": a mask hides the padding, and boxes are fractions of the image.
# With the others they are fractions of the canvas, whose padding a mask hides or leaves visible.
Padding = Literal["excluded", "masked", "visible"]


@dataclass(frozen=True)
class Execution:
    """Choices that change speed and memory, and the numbers only by rounding."""

    attention: Backend = "auto"
    compile: bool = False
    activation_checkpointing: bool = False
    cuda_graphs: bool = True


@dataclass(frozen=True)
class FeatureMap:
    values: Tensor  # (images, channels, height, width)
    mask: Tensor | None  # (images, height, width): true on the image, false on padding; None without padding


@dataclass(frozen=True)
class Output:
    """Predictions, and what discriminators read."""

    predictions: Predictions
    last_map: FeatureMap  # the backbone's
    encoded: list[FeatureMap]  # the encoder's output, by level
    queries: Tensor  # (images, queries, width): the last decoder layer's output


_compiled = cache(torch.compile)
register_dataclass(Predictions)  # so that a replay finds their tensors
register_dataclass(Edges)


class Detector(nn.Module, ABC):
    """`from_scratch` is for a backbone without pretrained weights: all of it trains, with live batch norm."""

    title: ClassVar[str]
    citation: ClassVar[str]
    processor: ClassVar[str]  # the name of its image processor in transformers
    learning_rate: ClassVar[float]  # on true labels
    default_threshold: ClassVar[float] = CONFIDENT  # each kind of class loss has its own scale of scores
    has_deformable_attention: ClassVar[bool] = True
    reads_mask: ClassVar[bool] = True
    has_masked_encoder: ClassVar[bool] = False  # can leave tokens out, as MRT's MAE needs

    backbone_channels: int  # of its last map
    encoded_channels: int
    levels: int  # of the encoder's output
    pad_size: Size | None = None  # of its processor
    padding: Padding = "excluded"

    def __init__(
        self, stock: Any, dropout: float = 0.0, from_scratch: bool = False, execution: Execution = Execution()
    ) -> None:
        super().__init__()
        self.stock, self.dropout, self.from_scratch, self.execution = stock, dropout, from_scratch, execution
        self.width: int = getattr(stock.config, "d_model", None) or stock.config.hidden_size
        stock.requires_grad_(True)
        if from_scratch:
            norms.thaw(self.network)
        else:
            backbone.freeze_stem(self.network)
        for module in stock.modules():
            if isinstance(module, nn.Conv2d) and module.kernel_size != (1, 1):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def network(self) -> Any:
        """The backbone proper: what a classifier was pretrained as."""
        return self.stock.model.backbone.model

    def _encoder(self) -> nn.Module:
        """What follows the backbone and works on all of its cells."""
        return self.stock.model.encoder

    def parts(self) -> dict[Part, Iterable[nn.Module]]:
        """A family adds its "projections". Whatever is in no part is "other"."""
        return {"backbone": [self.network], "encoder": [self._encoder()], "decoder": self.stock.model.decoder.layers}

    @abstractmethod
    def class_heads(self) -> list[Any]:
        """Every linear layer that has a row for each class."""

    @abstractmethod
    def forward(self, images: Images | Stem) -> Output: ...

    def _predict(self, images: Images | Stem) -> Predictions:
        return self(images).predictions

    def predict(self, images: Images | Stem) -> Predictions:
        if self.training and (self.from_scratch or self.dropout):  # such a pass can't be repeated
            return self._predict(images)
        if isinstance(images, Stem):
            about = images.canvas, images.sizes
            return replayed(self, lambda maps: self._predict(Stem(maps, *about)), images.maps, about)
        return replayed(self, lambda pixels: self._predict(Images(pixels, images.sizes)), images.pixels, images.sizes)

    def stem(self, images: Images) -> Stem:
        """A family without a stem to share keeps the pixels."""
        return Stem(images.pixels, (images.pixels.shape[2], images.pixels.shape[3]), images.sizes)

    @property
    def classes(self) -> tuple[str, ...]:
        return class_names(self.stock.config)

    def replace_classes(self, classes: Sequence[str], old_rows: Sequence[int | None]) -> None:
        """Class i keeps the weights of row `old_rows[i]`, or with None starts afresh."""
        names = {old: name for name, old in zip(classes, old_rows, strict=True)}
        firsts = enumerate(first_rows(self.stock.config))
        further = {row: names[first] for row, first in firsts if row != first and first in names}
        self._replace_rows([*old_rows, *further])
        self.stock.config.update(label_fields([*classes, *further.values()]))

    def _replace_rows(self, old_rows: Sequence[int | None]) -> None:
        replace_rows(self.class_heads(), old_rows)

    def at_size(self, preprocessing: Preprocessing, short_side: int, long_side: int | None) -> Preprocessing:
        """Its preprocessing for another image size."""
        if preprocessing.pad_size:
            return preprocessing.on_canvas(preprocessing.canvas_at(short_side, long_side))
        return preprocessing.with_size(size_rule(short_side, long_side))

    def prepare_for(self, preprocessing: Preprocessing) -> None:
        """Take from its processor's settings what the forward pass has to do itself."""
        self.pad_size = preprocessing.pad_size
        if self.pad_size and self.reads_mask:
            self.padding = getattr(self.stock.config, "detection_padding", "excluded")
            if self.padding not in get_args(Padding):
                raise UserError(
                    f"Set detection_padding in the model's config.json to one of: {', '.join(get_args(Padding))}."
                )

    @property
    def is_padding_known(self) -> bool:
        """No file of a model says how it was trained, unless a run has recorded it."""
        return not (self.pad_size and self.reads_mask) or hasattr(self.stock.config, "detection_padding")

    @property
    def is_export(self) -> bool:
        """Whether a run has written it."""
        return hasattr(self.stock.config, "detection_threshold")

    def record_padding(self, padding: Padding) -> None:
        self.padding = self.stock.config.detection_padding = padding

    def canvas_for(self, least: Size) -> Size:
        """The smallest input that the model takes, from this size up."""
        height, width = self.pad_size if self.pad_size and self.padding != "excluded" else least
        return max(least[0], height), max(least[1], width)

    def _on_canvas(self, pixels: Tensor) -> Tensor:
        height, width = canvas = self.canvas_for((pixels.shape[2], pixels.shape[3]))
        if canvas == pixels.shape[2:]:
            return pixels
        return nn.functional.pad(pixels, (0, width - pixels.shape[3], 0, height - pixels.shape[2]))

    def _by_class_and_image(self, predictions: Predictions, canvas: Size, sizes: Sequence[Size]) -> Predictions:
        """From the rows of the class head, and from boxes that may be fractions of the canvas."""
        logits = best_of_each_class(predictions.logits, first_rows(self.stock.config))
        predictions = replace(predictions, logits=logits)
        if self.padding == "excluded" or all(size == canvas for size in sizes):
            return predictions
        factors = torch.tensor([[canvas[1] / width, canvas[0] / height] * 2 for height, width in sizes])
        return predictions.stretched(factors.to(logits.device, non_blocking=True)[:, None])

    @property
    def threshold(self) -> float:
        """The score above which a detection counts as an object. A run records the one that suits its export."""
        return getattr(self.stock.config, "detection_threshold", self.default_threshold)

    @threshold.setter
    def threshold(self, value: float) -> None:
        self.stock.config.detection_threshold = value

    @property
    def nms(self) -> float | None:
        """The IoU above which the fainter of two boxes of a class goes. A run records one if its export needs it."""
        return getattr(self.stock.config, "detection_nms", None)

    @nms.setter
    def nms(self, value: float | None) -> None:
        if value != self.nms:
            self.stock.config.detection_nms = value

    @property
    def device(self) -> torch.device:
        return next(self.stock.parameters()).device

    @property
    def is_untrained(self) -> bool:
        """Whether a given model must be trained `from_scratch`."""
        return False

    def frozen_copy(self) -> Self:
        return copy.deepcopy(self).requires_grad_(False).eval()

    @property
    def has_norms(self) -> bool:
        """Whether its backbone has batch norms, which AdaBN can measure."""
        return bool(norms.batch_norms(self.network))

    def norms_of(self, images: Images) -> dict[str, Tensor]:
        """The backbone's statistics on these images, by their names in it. The images must have no padding."""
        network = copy.deepcopy(self.network).eval()
        norms.measure(network, images.pixels)
        return {name: buffer for name, buffer in network.named_buffers() if "running_" in name}

    def with_norms(self, statistics: Mapping[str, Tensor], stem_only: bool = False) -> Self:
        """A frozen copy whose backbone, or only its stem, normalises by what `norms_of` gave."""
        changed = self.frozen_copy()
        parts = backbone.stem_modules(changed.network) if stem_only else [changed.network]
        own = {id(buffer) for part in parts for buffer in part.buffers()}
        for name, buffer in changed.network.named_buffers():
            if name in statistics and id(buffer) in own:
                buffer.copy_(statistics[name])
        return changed

    def names_in(self, *parts: Part) -> list[str]:
        """The names of the trained parameters in these parts, or in all. A shared head is named once."""
        owners = self.parts().items()
        part_of = {id(p): part for part, modules in owners for module in modules for p in module.parameters()}
        return [
            name
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and (not parts or part_of.get(id(parameter), "other") in parts)
        ]

    def slow_parameters(self) -> list[nn.Parameter]:
        """What trains at a lower rate: a pretrained backbone, and the layers that place sampling points."""
        modules = [module.sampling_offsets for module in self.stock.modules() if hasattr(module, "sampling_offsets")]
        modules += [] if self.from_scratch else [self.network]
        return [parameter for module in modules for parameter in module.parameters()]

    def layer_runner(self, layer: Callable[..., Any], has_norms: bool = False) -> Callable[..., Any]:
        """A layer function, compiled or recomputed in the backward pass if that was asked for."""
        live_norms = self.from_scratch and has_norms  # recomputing would count a batch twice
        layer = _compiled(layer) if self.execution.compile else layer
        if self.execution.activation_checkpointing and torch.is_grad_enabled() and not live_norms:
            return partial(checkpoint, layer, use_reentrant=False)
        return layer
