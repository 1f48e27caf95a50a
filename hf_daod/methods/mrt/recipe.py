"""MRT's options and its three stages."""

from dataclasses import dataclass

from hf_daod.core.errors import UserError
from hf_daod.methods.mean_teacher import RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import DiscriminatorConfig
from hf_daod.methods.mrt.stages import CrossDomainMae, MaeConfig, Mrt
from hf_daod.methods.mrt.thresholds import ThresholdConfig
from hf_daod.methods.source_only import SourceViewConfig
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.training.optimization import Schedule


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
    teacher: TeacherConfig = TeacherConfig(nms=0.7)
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
