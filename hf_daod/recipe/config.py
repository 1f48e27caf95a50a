"""What every recipe can be told, and the stages that it turns into."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from hf_daod.core.errors import UserError, require
from hf_daod.core.structures import Size
from hf_daod.data.options import DataOptions
from hf_daod.method import Method
from hf_daod.models.creation import DetectorConfig
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.training.optimization import OptimizerConfig, Schedule
from hf_daod.training.trainer import TrainerConfig
from hf_daod_kernels import Backend


@dataclass(frozen=True)
class Scale:
    """The size of a run. Options that are left open follow it, and keep their values when the run is made longer."""

    steps: int  # of the last stage
    epoch: int | None  # steps; None when no dataset's length is known
    image: Size  # the usual training image, resized


@dataclass(frozen=True)
class Stage:
    """One method's training, from the plain detector that the stage before it left."""

    name: str
    streams: tuple[str, ...]  # "source", "target" or both
    schedule: Schedule
    method: Callable[[Detector, Preprocessing], Method]


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainerConfig):
    """A recipe's options. A group with a method `resolved(scale)` fills in its open values when the run begins."""

    name: ClassVar[str]

    model: str | None = None
    """The detector to start from: a folder or a Hub id."""
    backbone: str | None = None
    """For a new detector, its timm backbone. By default the papers' resnet50.tv_in1k."""
    detector: DetectorConfig = DetectorConfig()
    image_size: int | None = None
    """The short side that images are resized to. By default the model's own, and 800 for a new one."""
    max_image_size: int | None = None
    """The limit on the long side. By default five thirds of --image_size."""

    source: str | None = None
    """Labelled images: a file, a folder or hf://datasets/ORG/NAME."""
    target: str | None = None
    """Images of the new domain. Their labels, if any, are never used."""
    val: str | None = None
    """Labelled images to report on, never to decide on."""
    pseudo_labels: str | None = None
    """Another model's detections on --target, as a COCO dataset file. They are merged with the teacher's."""
    source_options: DataOptions = DataOptions()
    target_options: DataOptions = DataOptions()
    val_options: DataOptions = DataOptions()
    classes: list[str] | None = None
    """The classes of a detector that trains on --source first. By default the data's."""
    class_map: dict[str, str | None] = field(default_factory=dict)
    """Renames, merges or drops (null) the data's classes."""
    score_classes: list[str] | None = None
    """The classes to score. By default all that the detector and --val share."""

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
    schedule: Schedule = Schedule()
    optimizer: OptimizerConfig = OptimizerConfig()

    accumulation: int = 1
    """Parts that each process splits its share of a batch into, to save memory."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    precision: Literal["auto", "float32", "bf16"] = "auto"
    """By default bf16 on a GPU that has it. Weights, boxes and losses are always float32."""
    attention: Backend = "auto"
    """The attention backend. By default numba on CPU, triton on CUDA and torch elsewhere."""
    compile: bool = False
    """Run the detector's layers through torch.compile."""
    workers: int | None = None
    """Threads that load images, for each dataset and process. By default 1 on CPU and 8 on a GPU."""
    separate_shards: bool = False
    """Let each process read its own part of the data. The run then resumes only on as many processes."""
    log_with: str = "tensorboard"
    """Accelerate's trackers, joined by +, or none."""
    push_to_hub: str | None = None
    """A repository, ORG/NAME, to upload the result to."""
    public: bool = False
    """Create that repository as public, or allow one that is public already."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("image_size", "max_image_size", "steps", "epochs", "batch_size", "accumulation"):
            require(getattr(self, name) is None or getattr(self, name) > 0, name, "positive")
        require(self.workers is None or self.workers >= 0, "workers", "0 or more")
        require(self.max_image_size is None or self.image_size is not None, "max_image_size", "given with --image_size")
        require((self.max_image_size or 10**9) >= (self.image_size or 0), "max_image_size", "at least --image_size")
        if self.steps is not None and self.epochs is not None:
            raise UserError("Give --steps or --epochs, not both.")
        if self.model is not None and (self.backbone is not None or self.detector != DetectorConfig()):
            raise UserError("--backbone and --detector describe a new detector. Leave them out, or leave out --model.")

    def plan(self) -> list[Stage]:
        raise NotImplementedError
