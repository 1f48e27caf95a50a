"""Time our attention kernel beside the alternatives: python -m benchmarks.attention [--device cuda] [--dtype bf16]

The alternatives are measured if they are installed; docs/speed.md says how to install them.
"""

import argparse
import functools
import importlib.util
import math
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

from benchmarks.machine import describe
from hf_daod_kernels import offset_attention, resolve_backend
from hf_daod_kernels.hub import level_tensors
from hf_daod_kernels.integration import FastAttention, Model, attention_blocks
from hf_daod_kernels.operands import Operands
from hf_daod_kernels.reference import Shapes, locations_and_weights

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STRIDES = (8, 16, 32, 64)
HEADS, CHANNELS, POINTS, DECODER_QUERIES = 8, 32, 4, 300
SPREAD = 2.0  # pixels: the standard deviation of a sample's distance from its query, along each axis
GPU_BURST = 10  # calls between two synchronisations, so that launches overlap with the work as in training


class RivalAttention(nn.Module):
    """Another package's `attend(value, shapes, level_starts, locations, weights)`, with the stock signature."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend

    def forward(self, value: Tensor, shapes: Tensor, _: object, starts: Tensor, *samples: Tensor) -> Tensor:
        locations, weights = (tensor.contiguous() for tensor in samples[:2])
        return self.attend(value.contiguous(), shapes, starts, locations, weights)


def torch_ms_deform_attn() -> nn.Module:
    from torch_ms_deform_attn import ms_deform_attn

    return RivalAttention(ms_deform_attn)


def deformops() -> nn.Module:
    from deformops.registry import msda

    def attend(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        # It refuses weights of another type than the value's, also under autocast.
        return msda(value, shapes, starts, locations, weights.flatten(3).to(value.dtype)).flatten(2)

    return RivalAttention(attend)


# Each builds a module that can take the place of a stock attention block's `attn` child.
KERNELS: dict[str, Callable[[], nn.Module]] = {
    "ours": FastAttention,
    "transformers": MultiScaleDeformableAttention,
    "torch-ms-deform-attn": torch_ms_deform_attn,
    "deformops": deformops,
}


def available_kernels(device: torch.device | str) -> list[str]:
    rivals = ["torch-ms-deform-attn", *(["deformops"] if torch.device(device).type == "cuda" else [])]
    return ["ours", "transformers", *(name for name in rivals if importlib.util.find_spec(name.replace("-", "_")))]


def install_kernel(model: Model, name: str) -> Model:
    """Make a stock transformers model use the kernel `name`, in place."""
    rivals = [block for block in model.modules() if isinstance(getattr(block, "attn", None), RivalAttention)]
    for block in attention_blocks(model) + rivals:
        block.attn = KERNELS[name]()
    return model


def token_centres(shapes: Shapes) -> Tensor:
    axes = [((torch.arange(height) + 0.5) / height, (torch.arange(width) + 0.5) / width) for height, width in shapes]
    return torch.cat([torch.cartesian_prod(ys, xs).flip(1) for ys, xs in axes])


def make_operands(
    shapes: Shapes, centres: Tensor, scattered: bool, batch: int, dtype: torch.dtype, device: str
) -> Operands:
    """Samples near each query's centre (Q, 2), or `scattered` uniformly over the image."""
    samples = (batch, len(centres), HEADS, len(shapes), POINTS)
    offsets = torch.randn(*samples, 2) * SPREAD
    if scattered:
        offsets = (torch.rand(*samples, 2) - centres.view(-1, 1, 1, 1, 2)) * torch.tensor(shapes).flip(1)[:, None]
    value = torch.randn(batch, sum(h * w for h, w in shapes), HEADS, CHANNELS)
    references = centres[None, :, None].repeat(batch, 1, len(shapes), 1)
    operands = Operands(value, tuple(shapes), None, offsets, torch.randn(samples).flatten(3))
    return operands.map(lambda tensor: tensor.to(device, dtype))._replace(references=references.to(device))


def call_kernel(kernel: nn.Module, operands: Operands) -> Tensor:
    """From final locations and weights, in float32 as autocast leaves them."""
    value, shapes, _, locations, weights = operands
    sizes, starts = level_tensors(shapes, value.device)
    with torch.autocast(value.device.type, value.dtype, enabled=value.dtype != torch.float32):
        return kernel(value, sizes, shapes, starts, locations, weights, len(value))


def best_times(runs: Mapping[str, Callable[[], object]], device: str, rounds: int) -> dict[str, float]:
    """Each run's fastest call in milliseconds. They take turns, so that a busy moment falls on all alike."""
    burst = GPU_BURST if torch.device(device).type == "cuda" else 1
    synchronize = torch.get_device_module(device).synchronize
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds + 1):  # the first round also compiles
        for name, run in runs.items():
            synchronize(device)
            start = time.perf_counter()
            for _ in range(burst):
                run()
            synchronize(device)
            best[name] = min(best[name], (time.perf_counter() - start) * 1e3 / burst)
    return best


def forward_and_backward(attention: Callable[[Operands], Tensor], operands: Operands, output_grad: Tensor) -> object:
    leaves = operands.map(lambda tensor: tensor.detach().requires_grad_())._replace(references=operands.references)
    output = attention(leaves)
    return torch.autograd.grad(output, (leaves.value, leaves.points, leaves.scores), output_grad.to(output.dtype))


def working_kernels(operands: Operands, device: str) -> list[str]:
    """Another package's failure must not cost the others' figures."""
    ours, stock, *rivals = available_kernels(device)
    working = [ours, stock]
    for name in rivals:
        try:
            attention = functools.partial(call_kernel, KERNELS[name]())
            forward_and_backward(attention, operands, operands.value.new_ones(operands.output_shape))
        except Exception as error:
            print(f"{name} is left out: {error!r}")
        else:
            working.append(name)
    return working


def compare(title: str, raw: Operands, device: str, rounds: int) -> None:
    located = Operands(raw.value, raw.shapes, None, *locations_and_weights(raw))
    entries: dict[str, tuple[Callable[..., Tensor], Operands]] = {
        name: (functools.partial(call_kernel, KERNELS[name]()), located) for name in working_kernels(located, device)
    }
    entries["ours, from raw offsets"] = (lambda operands: offset_attention(*operands), raw)

    forwards = {name: functools.partial(attention, operands) for name, (attention, operands) in entries.items()}
    expected = forwards["transformers"]().float()
    errors = {name: (forward().float() - expected).abs().max().item() for name, forward in forwards.items()}
    output_grad = torch.randn_like(expected, dtype=raw.value.dtype)
    passes = {name: functools.partial(forward_and_backward, *entry, output_grad) for name, entry in entries.items()}
    columns = best_times(forwards, device, rounds), best_times(passes, device, rounds)

    print(f"\n{title:<28}{'forward':>12}{'/ ours':>9}{'+ backward':>12}{'/ ours':>9}{'difference':>12}")
    for name in entries:
        cells = "".join(f"{times[name]:>9.2f} ms{times[name] / times['ours']:>8.1f}x" for times in columns)
        print(f"  {name:<26}{cells}{errors[name]:>12.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="of the values")
    parser.add_argument("--image_size", type=int, nargs=2, default=[666, 1333], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    print(describe(options.device))
    (height, width), backend = options.image_size, resolve_backend("auto", options.device)
    shapes = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in STRIDES]
    print(f"{height} x {width}, batch {options.batch_size}, {options.dtype}; ours is {backend}")
    print("'difference' is the largest from transformers' output. Raw offsets add the softmax and location arithmetic.")
    for title, centres, scattered in (
        ("encoder, nearby samples", token_centres(shapes), False),
        ("encoder, uniform samples", token_centres(shapes), True),
        ("decoder", torch.rand(DECODER_QUERIES, 2), False),
    ):
        operands = make_operands(shapes, centres, scattered, options.batch_size, DTYPES[options.dtype], options.device)
        compare(title, operands, options.device, options.rounds)


if __name__ == "__main__":
    main()
