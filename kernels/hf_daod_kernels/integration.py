"""Put the kernel into stock transformers models."""

from typing import TypeVar

from torch import Tensor, nn

from hf_daod_kernels.attention import deformable_attention
from hf_daod_kernels.backends import Backend, require_known
from hf_daod_kernels.errors import KernelError
from hf_daod_kernels.reference import Shapes

Model = TypeVar("Model", bound=nn.Module)

# Each model family has its own class of this name, all with one signature.
STOCK_CLASS_NAME = "MultiScaleDeformableAttention"


class FastAttention(nn.Module):
    """Takes the place of an attention block's parameter-free `attn` child.

    It is no subclass of the stock module: transformers would swap that for the Hub's kernel at each `train()`.
    """

    def __init__(self, backend: Backend = "auto") -> None:
        super().__init__()
        require_known(backend)
        self.backend = backend

    def forward(
        self,
        value: Tensor,
        shapes_tensor: Tensor,
        shapes: Shapes,
        level_starts: Tensor,
        locations: Tensor,
        weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return deformable_attention(value, shapes, locations, weights, self.backend)

    def extra_repr(self) -> str:
        return f"backend={self.backend!r}"


def attention_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules of `model` whose `attn` child samples the feature pyramid."""
    return [
        block
        for block in model.modules()
        if isinstance(child := getattr(block, "attn", None), FastAttention) or type(child).__name__ == STOCK_CLASS_NAME
    ]


def use_fast_attention(model: Model, backend: Backend = "auto") -> Model:
    """Make every deformable attention block of `model` use `backend`, in place. Checkpoint keys do not change."""
    blocks = attention_blocks(model)
    if not blocks:
        raise KernelError(
            f"{type(model).__name__} has no {STOCK_CLASS_NAME} module to replace. Pass a transformers model that "
            "has one, such as Deformable DETR, RT-DETR or Grounding DINO, or use this model as it is."
        )
    for block in blocks:
        block.attn = FastAttention(backend).train(block.training)
    return model
