"""What a recipe is: a run's options, the stages that they turn into, and the method's name."""

from dataclasses import dataclass
from typing import ClassVar

from hf_daod.core.errors import UserError
from hf_daod.models.detector import Detector
from hf_daod.runs.options import RunOptions
from hf_daod.runs.plan import Stage

__all__ = ["Recipe", "Stage"]


@dataclass(frozen=True, kw_only=True)
class Recipe(RunOptions):
    """A subclass gives its `name`, adds its own options, and lists its stages in `plan`."""

    # For the card and the report.
    title: ClassVar[str] = ""
    citation: ClassVar[str] = ""
    own_options: ClassVar[tuple[str, ...]] = ()  # that the papers' presets leave alone

    def require_inputs(self) -> None:
        needed = {stream for stage in self.plan() for stream in stage.streams}
        if self.source is not None and "source" not in needed and not self.source_joins_target(has_labels=True):
            raise UserError(
                f"{self.name} uses no source data. Give the images as --target, or use adapt with --source."
            )
        if self.target is not None and "target" not in needed:
            raise UserError(f"{self.name} uses no target images. To score on labelled ones, give them as --val.")
        if self.target_labels is not None and "target_labels" not in needed:
            raise UserError(f"{self.name} takes no --target_labels. Use adapt, with a --model.")
        for stream, kind in (("source", "labelled"), ("target", "unlabelled")):
            if stream in needed and getattr(self, stream) is None:
                raise UserError(f"{self.name} needs --{stream}: {kind} images.")
        if self.model is None and not self.trains_classes:
            raise UserError(f"{self.name} needs --model, the detector to adapt. hf-daod source_only trains one.")

    def method_flags(self) -> list[str]:
        """The flags that make it another method when they leave their defaults. A group names its own `switches`."""
        groups = ((name, getattr(group, "switches", ())) for name, group in vars(self).items())
        return [*(f"{name}.{switch}" for name, switches in groups for switch in switches), "labeller", "pseudo_labels"]

    def suited_to(self, family: type[Detector]) -> "Recipe":
        """Without the parts that this family of detectors can't have."""
        return self
