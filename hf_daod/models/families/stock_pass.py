"""What the families share that run through transformers' own forward pass.

The stock model stays in evaluation mode, with gradients on. So it has no live norms, dropout, query groups or
denoising, and neither resuming nor the number of processes changes what it learns.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hf_daod.core.structures import Images, Predictions, Size, Stem
from hf_daod.models.detector import Detector, FeatureMap, Output
from hf_daod.models.fast.fusing import fuse
from hf_daod.models.parts import norms
from hf_daod_kernels.integration import attention_blocks, use_fast_attention


def _own_forward(module: nn.Module, *inputs: Any, **named: Any) -> Any:
    """Lists are copied: RT-DETR's encoder overwrites its input, which recomputing it would then start from."""
    return type(module).forward(module, *(list(x) if isinstance(x, list) else x for x in inputs), **named)


class StockPass(Detector):
    def __init__(self, stock: Any, *options: Any, **named: Any) -> None:
        super().__init__(stock, *options, **named)
        fuse(stock)
        if attention_blocks(stock):
            use_fast_attention(stock, self.execution.attention)
        self.train(False)

    @abstractmethod
    def _encoded(self, output: Any, last_map: Tensor) -> Sequence[Tensor]:
        """The maps in the output of `_encoder`."""

    @abstractmethod
    def _run(self, pixels: Tensor, mask: Tensor | None) -> tuple[Predictions, Tensor]:
        """Predictions, and the last layer's queries. `mask` is (images, height, width), and None without padding."""

    def _under_autocast(self) -> list[nn.Module]:
        """The modules beside the backbone and the encoder that compute no coordinates, and so bear bf16."""
        return []

    @property
    def is_untrained(self) -> bool:
        own = norms.batch_norms(self.network)
        return bool(own) and not any(norm.running_mean.any() for norm in own)

    def train(self, mode: bool = True) -> Self:
        """The stock model's `train` would look for Hub kernels."""
        self.training = mode
        for module in self.stock.modules():
            module.training = mode and self.from_scratch and isinstance(module, nn.BatchNorm2d)
        return self

    @contextmanager
    def _intercepted(self) -> Iterator[dict[nn.Module, Any]]:
        """Keep the outputs of the backbone and the encoder, and run those two as `execution` says.

        Only they and `_under_autocast` keep the caller's autocast. Under bf16, boxes would be off by pixels.
        """
        kind, outputs = self.device.type, {}
        precision = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

        def run(module: nn.Module, *inputs: Any, **named: Any) -> Any:
            with precision():
                output = self.layer_runner(_own_forward, has_norms=True)(module, *inputs, **named)
            outputs[module] = tree_map_only(Tensor, Tensor.float, output)
            return outputs[module]

        modules = self.network, self._encoder(), *self._under_autocast()
        for module in modules:
            module.forward = partial(run, module)
        try:
            with torch.autocast(kind, enabled=False):
                yield outputs
        finally:
            for module in modules:
                del module.forward

    def _padded(self, images: Images | Stem) -> tuple[Tensor, Tensor | None]:
        pixels = self._on_canvas(images.maps if isinstance(images, Stem) else images.pixels)
        pixels, canvas = pixels.contiguous(memory_format=torch.channels_last), pixels.shape[2:]
        if all(size == canvas for size in images.sizes):
            return pixels, None
        own = torch.tensor(images.sizes).to(pixels.device, non_blocking=True)[..., None, None]
        rows, columns = (torch.arange(side, device=pixels.device) for side in canvas)
        return pixels, (rows[:, None] < own[:, 0]) & (columns < own[:, 1])

    def _pass(self, pixels: Tensor, mask: Tensor | None, sizes: Sequence[Size]) -> tuple[Predictions, Tensor]:
        predictions, queries = self._run(pixels, None if self.padding == "visible" else mask)
        return self._by_class_and_image(predictions, (pixels.shape[2], pixels.shape[3]), sizes), queries

    def _predict(self, images: Images | Stem) -> Predictions:
        # Plain inference changes no module, so that threads can share a detector.
        plain = not (self.training or self.execution.compile or torch.is_autocast_enabled(self.device.type))
        with nullcontext() if plain else self._intercepted():
            return self._pass(*self._padded(images), images.sizes)[0]

    def forward(self, images: Images | Stem) -> Output:
        pixels, mask = self._padded(images)
        with self._intercepted() as outputs:
            predictions, queries = self._pass(pixels, mask, images.sizes)
        last_map = getattr(outputs[self.network], "feature_maps", outputs[self.network])[-1]

        def masked(values: Tensor) -> FeatureMap:
            return FeatureMap(
                values, None if mask is None else F.interpolate(mask[None].float(), values.shape[2:])[0] > 0
            )

        encoded = self._encoded(outputs[self._encoder()], last_map)
        return Output(predictions, masked(last_map), list(map(masked, encoded)), queries)
