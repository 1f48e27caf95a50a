"""What every recipe can be told, and the stages that it turns into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from hf_daod.core.errors import UserError, require
from hf_daod.core.structures import Size
from hf_daod.method import Method
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.recipe.inputs import InputOptions
from hf_daod.recipe.processes import ExecutionOptions
from hf_daod.recipe.start import DetectorOptions
from hf_daod.training.optimization import OptimizerConfig, Schedule
from hf_daod.training.trainer import TrainerConfig

LOCATIONS = ("model", "source", "target", "val", "pseudo_labels", "labeller")  # the options that name inputs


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
    streams: tuple[str, ...]  # "source", "target" or both
    schedule: Schedule
    method: Callable[[Detector, Preprocessing], Method]


@dataclass(frozen=True, kw_only=True)
class Recipe(ExecutionOptions, TrainerConfig, InputOptions, DetectorOptions):
    """A recipe's options. Each base class stands beside the code that reads it."""

    name: ClassVar[str]
    # For the card and the report.
    title: ClassVar[str] = ""
    citation: ClassVar[str] = ""

    output: str | None = None
    """The run's folder. By default runs/RECIPE."""
    steps: int | None = None
    """Optimiser steps, shared among the stages."""
    epochs: float | None = None
    """In place of --steps, passes over the smaller dataset."""
    batch_size: int = 8
    """Images of each domain in one optimiser step, over all processes."""
    select: Literal["auto", "last"] = "auto"
    """Stop and choose the export by a score that needs no labels, or run to the end and take the last."""
    mirror: bool | Literal["auto"] = "auto"
    """Mirror images at random. By default unless the classes' names or the detector show that this changes a class."""
    schedule: Schedule = Schedule()
    optimizer: OptimizerConfig = OptimizerConfig()

    push_to_hub: str | None = None
    """A repository, ORG/NAME, to upload the result to."""
    public: bool = False
    """Create that repository as public, or allow one that is public already."""

    def __post_init__(self) -> None:
        TrainerConfig.__post_init__(self)
        InputOptions.__post_init__(self)
        DetectorOptions.__post_init__(self)
        ExecutionOptions.__post_init__(self)
        for name in ("steps", "epochs", "batch_size"):
            require(getattr(self, name) is None or getattr(self, name) > 0, name, "positive")
        if self.steps is not None and self.epochs is not None:
            raise UserError("Give --steps or --epochs, not both.")
        for name in ("output", *LOCATIONS):
            require(getattr(self, name) != "", name, "a path, not empty")
        for flag, schedule in self.schedules().items():
            schedule.check(flag)

    def schedules(self) -> dict[str, Schedule]:
        """By flag."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Schedule)}

    @property
    def trains_classes(self) -> bool:
        """Whether the run begins with supervised training, and so may give the detector new classes."""
        return self.plan()[0].streams == ("source",)

    def require_inputs(self) -> None:
        needed = {stream for stage in self.plan() for stream in stage.streams}
        if self.source is not None and "source" not in needed:
            raise UserError(f"{self.name} uses no source data. Give the images as --target, or use mrt with --source.")
        if self.target is not None and "target" not in needed:
            raise UserError(f"{self.name} uses no target images. To score on labelled ones, give them as --val.")
        for stream, kind in (("source", "labelled"), ("target", "unlabelled")):
            if stream in needed and getattr(self, stream) is None:
                raise UserError(f"{self.name} needs --{stream}: {kind} images.")
        if self.model is None and not self.trains_classes:
            raise UserError(f"{self.name} needs --model, the detector to adapt. hf-daod source_only trains one.")

    def parts(self) -> dict[str, bool]:
        """The published method's parts, and whether these options use each. The card names those that they don't."""
        return {}

    def suited_to(self, family: type[Detector]) -> "Recipe":
        """Without the parts that this family of detectors can't have."""
        return self

    def plan(self) -> list[Stage]:
        raise NotImplementedError
