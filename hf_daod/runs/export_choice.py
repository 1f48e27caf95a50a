"""The label-free choice of the export, as one of the trainer's checks."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from hf_daod.method import Method
from hf_daod.selection.constants import CHECKS
from hf_daod.selection.selector import Selector
from hf_daod.training.checkpoints import Checkpoint
from hf_daod.training.trainer import Check


@dataclass
class ExportChoice(Check):
    selector: Selector
    method: Method
    steps: int  # of the stage

    @property
    def stopped(self) -> bool:  # type: ignore[override]
        return self.selector.state.stopped

    def look(self, done: int, is_last: bool, cancelled: Callable[[], bool]) -> dict[str, float]:
        interval = max(2, math.ceil(self.steps / CHECKS))  # single steps are too few to give up on
        return self.selector.check(self.method.exported, done, self.steps) if is_last or done % interval == 0 else {}

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        weights = {f"selected/{name}": tensor for name, tensor in self.selector.weights.items()}
        return {"selector": asdict(self.selector.state)}, weights

    def resume(self, checkpoint: Checkpoint) -> None:
        self.selector.resume(
            checkpoint.state["selector"], checkpoint.tensors("selected/"), self.steps, self.method.exported
        )
