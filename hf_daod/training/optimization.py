"""AdamW at two rates, and its schedule."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from hf_daod.core.errors import require


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW."""

    weight_decay: float = 1e-4
    """Decoupled weight decay."""
    clip_norm: float = 0.5
    """The limit on the norm of all gradients together."""
    slow_factor: float = 0.1
    """The share of the rate for a pretrained backbone, sampling offsets and reference points."""
    least_slow_rate: float = 0
    """The least rate for those, unless the main rate is lower still."""

    def __post_init__(self) -> None:
        require(self.weight_decay >= 0, "optimizer.weight_decay", "0 or more")
        require(self.clip_norm > 0, "optimizer.clip_norm", "positive")
        require(self.slow_factor >= 0, "optimizer.slow_factor", "0 or more")
        require(self.least_slow_rate >= 0, "optimizer.least_slow_rate", "0 or more")

    def slow_rate(self, rate: float) -> float:
        """A factor of 0 freezes them."""
        return self.slow_factor and max(rate * self.slow_factor, min(rate, self.least_slow_rate))


@dataclass(frozen=True)
class Schedule:
    """A stage's length and rates."""

    epochs: float = 30
    """Its length without --steps or --epochs, and otherwise its weight in sharing those among the stages."""
    learning_rate: float | None = None
    """The main rate. By default that of the detector's family, times the rate factor."""
    drop_at: float | None = None
    """The share of the stage after which rates drop tenfold."""
    dropout: float = 0.0
    """The student's dropout, in Deformable DETR."""
    rate_factor: float = 1
    """Without a learning rate, the multiple of the family's that is taken."""

    def check(self, flag: str) -> None:
        """A recipe may have several schedules, so only it knows this one's flag."""
        require(self.epochs is None or self.epochs > 0, f"{flag}.epochs", "positive")
        require(self.learning_rate is None or self.learning_rate > 0, f"{flag}.learning_rate", "positive")
        require(self.rate_factor > 0, f"{flag}.rate_factor", "positive")
        require(self.drop_at is None or 0 <= self.drop_at <= 1, f"{flag}.drop_at", "from 0 to 1")
        require(0 <= self.dropout < 1, f"{flag}.dropout", "from 0 to below 1")

    def for_family(self, own_rate: float) -> "Schedule":
        return replace(self, learning_rate=self.learning_rate or own_rate * self.rate_factor)

    def rate_at(self, step: int, horizon: int) -> float:
        assert self.learning_rate is not None, "call for_family first"
        dropped = self.drop_at is not None and step >= round(self.drop_at * horizon)
        return self.learning_rate * (0.1 if dropped else 1)


class Optimizer:
    """Trains every parameter that requires a gradient. A submodule names its slow ones in `slow_parameters`."""

    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        self.config = config
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        slow = {p for module in model.modules() for p in getattr(module, "slow_parameters", list)()}
        groups = [
            {"params": [p for p in self.parameters.values() if (p in slow) == is_slow]} for is_slow in (False, True)
        ]
        self.adamw = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)

    def clip(self) -> Tensor:
        """Clip the gradients, and give their norm before."""
        return nn.utils.clip_grad_norm_(self.parameters.values(), self.config.clip_norm, foreach=True)

    def step(self, rate: float) -> None:
        for group, own in zip(self.adamw.param_groups, (rate, self.config.slow_rate(rate)), strict=True):
            group["lr"] = own
        self.adamw.step()
        increment_version(list(self.parameters.values()))  # the fused kernel doesn't, and `models.prepared` reads it

    def clear(self) -> None:
        self.adamw.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """The moments and step counts, by "kind/parameter name"."""
        state = self.adamw.state
        return {f"{kind}/{name}": t for name, p in self.parameters.items() for kind, t in state.get(p, {}).items()}

    def load(self, tensors: dict[str, Tensor]) -> None:
        for key, saved in tensors.items():
            kind, name = key.split("/", 1)
            parameter = self.parameters[name]
            # The fused kernel walks a parameter and its moments in memory order, so they need the same strides.
            room = torch.empty_like(saved, device=parameter.device) if kind == "step" else torch.empty_like(parameter)
            self.adamw.state[parameter][kind] = room.copy_(saved)
