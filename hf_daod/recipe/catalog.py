"""The four recipes."""

from dataclasses import dataclass, replace

from hf_daod.data.views import View
from hf_daod.errors import UserError, require
from hf_daod.methods.dru import Dru, DruConfig
from hf_daod.methods.mean_teacher import MeanTeacher, RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt import CrossDomainMae, MaeConfig, Mrt
from hf_daod.methods.source_only import SourceOnly
from hf_daod.modeling.detector import Detector
from hf_daod.preprocessing import Preprocessing
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.teaching.discriminators import DiscriminatorConfig
from hf_daod.teaching.thresholds import ThresholdConfig
from hf_daod.training.optimization import Schedule

# presets/paper.yaml takes back every way in which these defaults differ from the papers.
_TEACHER = TeacherConfig()


@dataclass(frozen=True)
class SourceViewConfig:
    """The augmentation of source-only training."""

    crops: bool = True
    """Crop and rescale at random."""
    largest_side: int | None = None
    """The largest random short side; the others and the crops scale with it. By default they centre on --image_size."""
    strong: bool = False
    """Also jitter colours, grey and blur."""

    def __post_init__(self) -> None:
        require(self.largest_side is None or self.largest_side > 0, "source_view.largest_side", "positive")

    def stage(self, schedule: Schedule) -> Stage:
        def method(detector: Detector, preprocessing: Preprocessing) -> SourceOnly:
            side = (self.largest_side or preprocessing.short_side * 7 // 6) if self.crops else None
            return SourceOnly(detector, View(self.strong, side))

        return Stage("source_only", ("source",), schedule, method)


@dataclass(frozen=True, kw_only=True)
class SourceOnlyRecipe(Recipe):
    """Train a detector on labelled images."""

    name = "source_only"
    schedule: Schedule = Schedule(epochs=80, drop_at=0.75, dropout=0.1)
    source_view: SourceViewConfig = SourceViewConfig()

    def plan(self) -> list[Stage]:
        return [self.source_view.stage(self.schedule)]


@dataclass(frozen=True, kw_only=True)
class MeanTeacherRecipe(Recipe):
    """Adapt a detector to unlabelled images with a mean teacher."""

    name = "mean_teacher"
    teacher: TeacherConfig = _TEACHER
    retraining: RetrainingConfig = RetrainingConfig()

    def plan(self) -> list[Stage]:
        return [
            Stage(self.name, ("target",), self.schedule, lambda d, _: MeanTeacher(d, self.teacher, self.retraining))
        ]


@dataclass(frozen=True, kw_only=True)
class DruRecipe(Recipe):
    """Adapt a detector to unlabelled images with Dynamic Retraining-Updating."""

    name = "dru"
    teacher: TeacherConfig = _TEACHER
    dru: DruConfig = DruConfig()

    def plan(self) -> list[Stage]:
        return [Stage(self.name, ("target",), self.schedule, lambda d, _: Dru(d, self.teacher, self.dru))]


@dataclass(frozen=True, kw_only=True)
class MrtRecipe(Recipe):
    """Adapt with Masked Retraining Teacher-student: source-only training, cross-domain MAE, then teaching."""

    name = "mrt"
    stages: str | None = None
    """Which of source_only, mae and teaching to run, joined by +. By default all, or with --model the last two."""
    source_schedule: Schedule = Schedule(epochs=50, drop_at=0.8, dropout=0.1)
    mae_schedule: Schedule = Schedule(epochs=40, drop_at=0.75)
    schedule: Schedule = Schedule(epochs=80)
    source_view: SourceViewConfig = SourceViewConfig()
    teacher: TeacherConfig = replace(_TEACHER, nms=0.7, threshold=0.3)
    retraining: RetrainingConfig = RetrainingConfig(enabled=True)
    thresholds: ThresholdConfig = ThresholdConfig()
    # At the paper's weights they loosened the boxes on real images.
    discriminators: DiscriminatorConfig = DiscriminatorConfig(backbone=0.03, encoder=0.1, decoder=0.1)
    mae: MaeConfig = MaeConfig()

    def _teaching(self, detector: Detector, _: Preprocessing) -> Mrt:
        return Mrt(detector, self.teacher, self.retraining, self.thresholds, self.discriminators, self.mae)

    def plan(self) -> list[Stage]:
        both = ("source", "target")
        stages = [
            self.source_view.stage(self.source_schedule),
            Stage("mae", both, self.mae_schedule, lambda detector, _: CrossDomainMae(detector, self.mae)),
            Stage("teaching", both, self.schedule, self._teaching),
        ]
        if self.stages is None:
            return stages if self.model is None else stages[1:]
        if unknown := set(self.stages.split("+")) - {stage.name for stage in stages}:
            raise UserError(f"--stages has {', '.join(unknown)}. Join some of source_only, mae and teaching with +.")
        return [stage for stage in stages if stage.name in self.stages.split("+")]


RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe for recipe in (SourceOnlyRecipe, MeanTeacherRecipe, DruRecipe, MrtRecipe)
}
