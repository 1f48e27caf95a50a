"""Options that were given, and that the run has no use for. They are told, since one file may serve many runs."""

import logging
from dataclasses import asdict

from hf_daod.core.grouping import grouped
from hf_daod.recipe.config import Recipe
from hf_daod.reporting.facts import by_flag

logger = logging.getLogger(__name__)

# Flags or groups, and the flags of which one must be set for them to act.
_SWITCHES = {
    ("source_options", "source_loss"): ("source",),
    ("target_options",): ("target",),
    ("target_labels_options",): ("target_labels",),
    ("val_options", "score_classes", "evaluate_every", "evaluate_student"): ("val",),
    ("class_map",): ("source", "target_labels", "val", "pseudo_labels", "labeller"),
    ("val_seed",): ("val_share",),
    ("public",): ("push_to_hub",),
    ("dru.mask_block", "dru.mask_ratio"): ("dru.masked_view",),
    ("dru.window",): ("dru.dynamic", "dru.historical_loss"),
    ("dru.retrain",): ("dru.dynamic",),
    ("retraining.period", "retraining.every"): ("retraining.enabled",),
    ("thresholds.gain", "thresholds.floor", "thresholds.ceiling", "thresholds.every"): ("thresholds.dynamic",),
    ("mae.until", "mae.steps"): ("mae.enabled",),
    ("source_view.largest_side",): ("source_view.crops",),
}


def _causes(recipe: Recipe) -> dict[str, str]:
    """Why a flag or a group would have no effect in this run."""
    values, stages = by_flag(asdict(recipe)), recipe.plan()
    causes = {
        flag: "without " + " or ".join(f"--{switch}" for switch in switches)
        for flags, switches in _SWITCHES.items()
        if not any(values.get(switch) for switch in switches)
        for flag in flags
    }
    for name, schedule in recipe.schedules().items():
        if not any(stage.schedule is schedule for stage in stages):
            causes[name] = "since its stage is not run"
        elif len(stages) == 1 and (recipe.steps or recipe.epochs):
            causes[f"{name}.epochs"] = "beside --steps or --epochs"
    if not recipe.trains_classes:
        causes["source_view"] = "since its stage is not run"
    if "target" not in stages[-1].streams:
        causes |= dict.fromkeys(("select", "teacher"), "since no stage trains on --target")
    return causes


def idle_options(recipe: Recipe, preset: Recipe) -> dict[str, str]:
    """The cause by flag, of those that differ from `preset`: a preset's own options serve all recipes."""
    causes, unasked = _causes(recipe), by_flag(asdict(preset))
    given = [flag for flag, value in by_flag(asdict(recipe)).items() if value != unasked[flag]]
    return {flag: cause for flag in given if (cause := causes.get(flag) or causes.get(flag.partition(".")[0]))}


def warn_of_idle_options(recipe: Recipe, preset: Recipe) -> None:
    for cause, flags in grouped((cause, f"--{flag}") for flag, cause in idle_options(recipe, preset).items()).items():
        logger.warning("%s %s no effect %s.", ", ".join(flags), "has" if len(flags) == 1 else "have", cause)
