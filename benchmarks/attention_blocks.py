"""Time each family's decoder attention block beside stock's: python -m benchmarks.attention_blocks

A block includes its projections, which our kernel does not speed up. Weights and inputs are random.
"""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.d_fine.modeling_d_fine import DFineMultiscaleDeformableAttention
from transformers.models.rf_detr.modeling_rf_detr import RfDetrMultiscaleDeformableAttention
from transformers.models.rt_detr.modeling_rt_detr import RTDetrMultiscaleDeformableAttention
from transformers.models.rt_detr_v2.modeling_rt_detr_v2 import RTDetrV2MultiscaleDeformableAttention

from benchmarks.attention import DECODER_QUERIES, best_times
from benchmarks.machine import describe
from hf_daod_kernels import use_fast_attention

WIDTH = 256
# How to build each block, and the strides of its levels. DEIMv2 has D-FINE's block, and LW-DETR has RF-DETR's.
BLOCKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "RT-DETR": (lambda: RTDetrMultiscaleDeformableAttention(transformers.RTDetrConfig(), 8, 4), (8, 16, 32)),
    "RT-DETRv2": (lambda: RTDetrV2MultiscaleDeformableAttention(transformers.RTDetrV2Config()), (8, 16, 32)),
    "D-FINE": (
        lambda: DFineMultiscaleDeformableAttention(transformers.DFineConfig(decoder_n_points=[3, 6, 3])),
        (8, 16, 32),
    ),
    "RF-DETR": (lambda: RfDetrMultiscaleDeformableAttention(transformers.RfDetrConfig(), 16, 2), (16,)),
}


def random_inputs(strides: tuple[int, ...], side: int, batch: int, device: str) -> dict[str, Any]:
    shapes = [(side // stride,) * 2 for stride in strides]
    queries, memory = (
        torch.randn(batch, count, WIDTH, device=device, requires_grad=True)
        for count in (DECODER_QUERIES, sum(h * w for h, w in shapes))
    )
    boxes = torch.rand(batch, DECODER_QUERIES, 1, 4) * torch.tensor([1, 1, 0.3, 0.3])
    return {
        "hidden_states": queries,
        "encoder_hidden_states": memory,
        "reference_points": boxes.to(device),
        "spatial_shapes": torch.tensor(shapes, device=device),
        "spatial_shapes_list": shapes,
    }


@torch.no_grad()
def forward(block: nn.Module, inputs: dict[str, Any]) -> Tensor:
    return block(**inputs)[0]


def forward_and_backward(block: nn.Module, inputs: dict[str, Any]) -> object:
    leaves = [inputs["hidden_states"], inputs["encoder_hidden_states"], *block.parameters()]
    return torch.autograd.grad(block(**inputs)[0].square().sum(), leaves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--image_size", type=int, default=640, help="pixels a side")
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()

    torch.manual_seed(0)
    print(f"{describe(options.device)}\n{options.image_size} pixels a side, batch {options.batch_size}, float32")
    print(f"\n{'ms':<12}{'forward':>9}{'stock':>9}{'ratio':>8}{'+ backward':>12}{'stock':>9}{'ratio':>8}")
    for family, (build, strides) in BLOCKS.items():
        stock = build().to(options.device)
        blocks = {"ours": use_fast_attention(copy.deepcopy(stock)), "stock": stock}
        inputs = random_inputs(strides, options.image_size, options.batch_size, options.device)
        torch.testing.assert_close(forward(blocks["ours"], inputs), forward(stock, inputs), rtol=1e-4, atol=1e-4)
        row = f"{family:<12}"
        for run, width in ((forward, 9), (forward_and_backward, 12)):
            runs = {name: functools.partial(run, block, inputs) for name, block in blocks.items()}
            times = best_times(runs, options.device, options.rounds)
            row += f"{times['ours']:>{width}.2f}{times['stock']:>9.2f}{times['stock'] / times['ours']:>7.1f}x"
        print(row, flush=True)


if __name__ == "__main__":
    main()
