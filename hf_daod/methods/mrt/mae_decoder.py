"""MRT's masked autoencoder: from a fifth of the encoder's tokens, rebuild the backbone's last map."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_daod.core.structures import Size
from hf_daod.models.creation import new_decoder_layer
from hf_daod.models.families.deformable_detr import DeformableDetr, Features, full_precision
from hf_daod.models.fast.products import dense
from hf_daod.models.parts.layers import Memory, decoder_layer


def draw_visible(seeds: Sequence[int], tokens: int, mask_ratio: float) -> Tensor:
    """(images, tokens) on the host: false for each token with probability `mask_ratio`."""
    return torch.from_numpy(np.stack([np.random.default_rng(seed).random(tokens) >= mask_ratio for seed in seeds]))


class MaeDecoder(nn.Module):
    """One query for each cell of the backbone's last map. `grid` is that map's shape at the usual image size."""

    def __init__(self, detector: DeformableDetr, grid: Size, layers: int = 2) -> None:
        super().__init__()
        width = detector.width
        self.queries = nn.Parameter(torch.randn(*grid, 2 * width))  # position, then content
        self.mask_embedding = nn.Parameter(torch.randn(width))
        self.reference_points = nn.Linear(width, 2)
        layer = new_decoder_layer(detector.stock)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(layers))  # all start alike, as released
        self.output = nn.Linear(width, detector.backbone_channels)

    def slow_parameters(self) -> list[nn.Parameter]:
        offsets = [layer.get_submodule("encoder_attn.sampling_offsets") for layer in self.layers]
        return [parameter for module in (self.reference_points, *offsets) for parameter in module.parameters()]

    def _table(self, extent: Size, shape: Size) -> Tensor:
        """(cells, 2 · width): the queries stretched over an image's own cells, then padded to the batch's map."""
        table = self.queries.permute(2, 0, 1)[None]
        if table.shape[2:] != extent:
            table = F.interpolate(table, extent, mode="bilinear")
        return F.pad(table[0], (0, shape[1] - extent[1], 0, shape[0] - extent[0])).flatten(1).t()

    def forward(self, detector: DeformableDetr, features: Features, memory: Memory, visible: Tensor) -> Tensor:
        """(images,): the mean squared error over each image's own cells, masked or not."""
        geometry, level = features.geometry, features.last_level
        tables = [self._table(extent, geometry.shapes[level]) for extent in geometry.extents[level]]
        positions, content = torch.stack(tables).chunk(2, -1)
        shown = geometry.split(visible[..., None])[level].flatten(1).to(content.device, non_blocking=True)
        x = torch.where(shown[..., None], content, self.mask_embedding)
        # The ratios come from real padding alone, never from the mask.
        references = full_precision(self.reference_points, positions).sigmoid()[:, :, None] * geometry.ratios[:, None]
        real = geometry.masks[level].flatten(1)
        run = detector.layer_runner(decoder_layer)
        dropout, backend = detector.active_dropout, detector.execution.attention
        for layer in self.layers:
            x = run(layer, x, positions, references, memory, dropout, backend, None if geometry.valid is None else real)
        wanted = features.last_map.detach().flatten(2).transpose(1, 2)
        errors = (dense(self.output, x).float() - wanted).square().mean(-1)
        return (errors * real).sum(1) / real.sum(1)
