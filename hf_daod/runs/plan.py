"""The stages of a run, and the size that its open options follow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from hf_daod.core.structures import Size
from hf_daod.method import Method
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.training.optimization import Schedule


@dataclass(frozen=True)
class Scale:
    """The size of a run. Options that are left open follow it, and keep their values when the run is made longer."""

    steps: int  # of the last stage
    epoch: int | None  # steps; None when no dataset's length is known
    image: Size  # the usual training image, resized


@runtime_checkable
class FollowsScale(Protocol):
    """A group of options that fills in its open values when the run begins."""

    def resolved(self, scale: Scale) -> Any: ...


@dataclass(frozen=True)
class Stage:
    """One method's training, from the plain detector that the stage before it left."""

    name: str
    streams: tuple[str, ...]  # some of "source", "target_labels" and "target", in this order
    schedule: Schedule
    method: Callable[[Detector, Preprocessing], Method]
    usual_epochs: float = 1  # for a schedule that leaves them open

    @property
    def epochs(self) -> float:
        return self.schedule.epochs or self.usual_epochs
