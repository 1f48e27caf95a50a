"""What every run can be told."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from hf_daod.core.errors import UserError, require
from hf_daod.runs.accelerator import ExecutionOptions
from hf_daod.runs.inputs.datasets import InputOptions
from hf_daod.runs.inputs.detector import DetectorOptions
from hf_daod.runs.plan import Stage
from hf_daod.runs.validation import ValidationOptions
from hf_daod.training.optimization import OptimizerConfig, Schedule
from hf_daod.training.trainer import TrainerConfig

LOCATIONS = (
    "model",
    "source",
    "target",
    "target_labels",
    "val",
    "pseudo_labels",
    "labeller",
)  # the options that name inputs


@dataclass(frozen=True, kw_only=True)
class RunOptions(ExecutionOptions, TrainerConfig, ValidationOptions, InputOptions, DetectorOptions):
    """Each base class stands beside the code that reads it."""

    name: ClassVar[str]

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

    passes: str | None = None
    """A file in which runs keep their passes over the target, so that an experiment doesn't repeat another's."""
    report: bool = True
    """Write report.html and before_after.png."""
    push_to_hub: str | None = None
    """A repository, ORG/NAME, to upload the result to."""
    public: bool = False
    """Create that repository as public, or allow one that is public already."""

    def __post_init__(self) -> None:
        TrainerConfig.__post_init__(self)
        ValidationOptions.__post_init__(self)
        InputOptions.__post_init__(self)
        DetectorOptions.__post_init__(self)
        ExecutionOptions.__post_init__(self)
        for name in ("steps", "epochs", "batch_size"):
            require(getattr(self, name) is None or getattr(self, name) > 0, name, "positive")
        if self.steps is not None and self.epochs is not None:
            raise UserError("Give --steps or --epochs, not both.")
        for name in ("output", "passes", *LOCATIONS):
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

    def plan(self) -> list[Stage]:
        raise NotImplementedError
