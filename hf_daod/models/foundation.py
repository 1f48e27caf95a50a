"""A frozen vision transformer, such as DINOv2, as a source of patch tokens."""

import inspect
import os
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoModel, ImageProcessingMixin

from hf_daod.core.errors import UserError
from hf_daod.core.structures import Size
from hf_daod.models.fast.dense_attention import use_own_attention
from hf_daod.models.fast.fusing import fuse
from hf_daod.models.runtime import quiet_transformers


class Unavailable(UserError):
    """The weights can't be had, as on a machine without a network."""


class FoundationModel:
    def __init__(self, location: str, depths: Sequence[float], device: torch.device) -> None:
        """`depths` are the layers to read, as shares of all. Those behind the deepest are not loaded."""
        path = os.path.expanduser(location)
        try:
            config = AutoConfig.from_pretrained(path, trust_remote_code=False)
            has_patches = isinstance(getattr(config, "patch_size", None), int) and hasattr(config, "hidden_size")
            if not has_patches or hasattr(config, "depths"):
                raise ValueError(f"it is a {config.model_type} model")
            self.layers = [max(1, round(depth * config.num_hidden_layers)) for depth in depths]
            config.num_hidden_layers = max(self.layers)
            with quiet_transformers():  # it would list the weights of those layers
                model = AutoModel.from_pretrained(path, config=config, dtype=torch.float32)
            processor = ImageProcessingMixin.get_image_processor_dict(path)[0]
        except (OSError, HFValidationError, httpx.HTTPError, SafetensorError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise Unavailable(f"Could not load {location}: {reason}") from error
        except ValueError as error:
            raise UserError(
                f"--teacher.second_opinion {location} must be a plain vision transformer, such as DINOv2: {error}"
            ) from error
        fuse(model)
        use_own_attention(model)
        self.model, self.device = model.to(device).eval(), device
        self.model_type: str = config.model_type
        self.width: int = config.hidden_size
        statistics = torch.tensor([processor["image_mean"], processor["image_std"]], device=device)
        self._mean, self._deviation = statistics[..., None, None]
        takes = inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}

    @torch.no_grad()
    def tokens(self, pixels: Tensor, grid: Size) -> Tensor:
        """(depths, rows, columns, width) float16, on the host, of one uint8 image stretched to `grid` patches."""
        size = [side * self.model.config.patch_size for side in grid]
        image = F.interpolate(pixels[None].to(self._mean) / 255, size, mode="bicubic", antialias=True)
        output = self.model((image - self._mean) / self._deviation, output_hidden_states=True, **self._options)
        # The patches follow the class token and any registers.
        patches = torch.cat([output.hidden_states[layer][:, -grid[0] * grid[1] :] for layer in self.layers])
        return F.layer_norm(patches.float(), (self.width,)).unflatten(1, grid).half().cpu()
