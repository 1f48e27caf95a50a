"""Put the kernel into stock transformers models."""

from typing import Any, TypeVar

from torch import Tensor, nn

from hf_daod_kernels.attention import deformable_attention
from hf_daod_kernels.backends import Backend, require_known
from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.reference import Shapes, geometry_dtype

Model = TypeVar("Model", bound=nn.Module)

# Most families' blocks sample through an `attn` child. Each has its own class of this name, all with one signature.
STOCK_CLASS_NAME = "MultiScaleDeformableAttention"
# The blocks that have no such child. By name, since importing their classes takes seconds.
V2_BLOCK_NAMES = {f"{family}MultiscaleDeformableAttention" for family in ("RTDetrV2", "DFine", "Deimv2")}


class FastAttention(nn.Module):
    """Takes the place of an attention block's parameter-free `attn` child.

    It is no subclass of the stock module: transformers would swap that for the Hub's kernel at each `train()`.
    """

    def __init__(self, backend: Backend = "auto") -> None:
        super().__init__()
        self.backend = backend

    def forward(
        self,
        value: Tensor,
        shapes_tensor: Tensor,
        shapes: Shapes,
        level_starts: Tensor | None,
        locations: Tensor,
        weights: Tensor,
        im2col_step: int | None,
    ) -> Tensor:
        return deformable_attention(value, shapes, locations, weights, self.backend)

    def extra_repr(self) -> str:
        return f"backend={self.backend!r}"


def is_stock_block(module: nn.Module) -> bool:
    return type(module).__name__ in V2_BLOCK_NAMES or type(getattr(module, "attn", None)).__name__ == STOCK_CLASS_NAME


def attention_blocks(model: nn.Module) -> list[nn.Module]:
    """The deformable attention blocks of `model`, whether or not they use our kernel yet."""
    return [
        module
        for module in model.modules()
        if is_stock_block(module) or isinstance(getattr(module, "attn", None), FastAttention)
    ]


def widen_references(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """A pre-hook. A stock block adds its offsets in the references' type, and bf16 misses by whole pixels."""
    references = kwargs.get("reference_points")
    if references is None:
        return None
    return args, {**kwargs, "reference_points": references.to(geometry_dtype(references))}


def adapt(block: nn.Module) -> None:
    """Make a stock block hand float32 locations to its `attn` child."""
    if type(block).__name__ in V2_BLOCK_NAMES:
        from hf_daod_kernels.v2_blocks import FAST_CLASSES

        block.__class__ = FAST_CLASSES[type(block)]
    else:
        block.register_forward_pre_hook(widen_references, with_kwargs=True)


def use_fast_attention(model: Model, backend: Backend = "auto") -> Model:
    """Make every deformable attention block of `model` use `backend`, in place. Checkpoint keys do not change."""
    require_known(backend)
    blocks = attention_blocks(model)
    if not blocks:
        raise KernelError(
            f"{type(model).__name__} has no deformable attention that the kernel can replace. Pass a transformers "
            "model such as Deformable DETR, RT-DETR, D-FINE or RF-DETR, or use this model as it is."
        )
    for block in blocks:
        if is_stock_block(block):
            adapt(block)
        block.attn = FastAttention(backend).train(block.training)
    return model
