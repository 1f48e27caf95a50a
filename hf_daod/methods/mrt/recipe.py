"""MRT's options and its three stages."""

import logging
from dataclasses import dataclass, replace
from itertools import compress

from hf_daod.core.errors import UserError
from hf_daod.methods.mean_teacher import RetrainingConfig, TeacherConfig
from hf_daod.methods.mrt.discriminators import DiscriminatorConfig
from hf_daod.methods.mrt.stages import CrossDomainMae, MaeConfig, Mrt
from hf_daod.methods.mrt.thresholds import ThresholdConfig
from hf_daod.methods.source_only import SourceViewConfig
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.second_opinion import NO_SECOND_OPINION
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.training.optimization import Schedule

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MrtRecipe(Recipe):
    """Adapt with Masked Retraining Teacher-student: source-only training, cross-domain MAE, then teaching."""

    name = "mrt"
    title = "Masked Retraining Teacher-student (MRT)"
    citation = (
        "Zhao, Wei, Chen, Li, Yang, Peng and Liu. "
        "Masked Retraining Teacher-Student Framework for Domain Adaptive Object Detection. ICCV 2023."
    )
    stages: str | None = None
    """Which of source_only, mae and teaching to run, joined by +. By default see --model and --mae.stage."""
    source_schedule: Schedule = Schedule(epochs=50, drop_at=0.8, dropout=0.1)
    mae_schedule: Schedule = Schedule(epochs=40, drop_at=0.75)
    schedule: Schedule = Schedule(epochs=80)
    source_view: SourceViewConfig = SourceViewConfig()
    teacher: TeacherConfig = TeacherConfig(nms=0.7)
    retraining: RetrainingConfig = RetrainingConfig(enabled=True)
    thresholds: ThresholdConfig = ThresholdConfig()
    discriminators: DiscriminatorConfig = DiscriminatorConfig()
    mae: MaeConfig = MaeConfig()

    source_loss: bool = True
    """With false, teaching skips the source images if a second opinion has learnt them and no other part needs them."""

    def method_flags(self) -> list[str]:
        has_all_stages = {"mae", "teaching"} <= {stage.name for stage in self.plan()}
        acting = {"stages": not has_all_stages, "source_loss": self.teacher.second_opinion != NO_SECOND_OPINION}
        return [*super().method_flags(), *compress(acting, acting.values())]

    def suited_to(self, family: type[Detector]) -> "MrtRecipe":
        stages = [stage.name for stage in self.plan()]
        if family.has_masked_encoder or not (self.mae.enabled or "mae" in stages):
            return self
        cause = f"{family.title}'s encoder can't leave tokens out"
        if stages == ["mae"]:
            raise UserError(f"{cause}, so it has no MAE stage. Take --stages teaching.")
        logger.info("Leaving out the MAE, since %s.", cause)
        others = self.stages and "+".join(name for name in stages if name != "mae")
        return replace(self, stages=others, mae=replace(self.mae, enabled=False, stage=False))

    def _teaching(self, detector: Detector, _: Preprocessing) -> Mrt:
        heads = self.thresholds, self.discriminators, self.mae
        return Mrt(detector, self.teacher, self.retraining, *heads, self.source_loss)

    def plan(self) -> list[Stage]:
        both = ("source", "target")
        stages = [
            self.source_view.stage(self.source_schedule),
            Stage("mae", both, self.mae_schedule, lambda detector, _: CrossDomainMae(detector, self.mae)),
            Stage("teaching", both, self.schedule, self._teaching),
        ]
        if self.stages is None:
            return list(compress(stages, (self.model is None, self.mae.stage, True)))
        if unknown := set(self.stages.split("+")) - {stage.name for stage in stages}:
            raise UserError(f"--stages has {', '.join(unknown)}. Join some of source_only, mae and teaching with +.")
        return [stage for stage in stages if stage.name in self.stages.split("+")]
