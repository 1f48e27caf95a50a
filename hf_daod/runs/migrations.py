"""From what earlier releases stored to today's: settings, a run's record and a checkpoint's state."""

import logging
from typing import Any

from hf_daod.reporting.facts import by_flag

logger = logging.getLogger(__name__)

# A run keeps its own value of these where today's command leaves them at their default, which has changed or is new.
_CHANGED_DEFAULTS = (
    *("teacher.tta", "teacher.second_opinion", "teacher.mosaic", "teacher.threshold", "teacher.nms"),
    *("teacher.calibrate", "dru.masked_view", "dru.historical_loss", "dru.dynamic", "dru.teacher_interval"),
    *("retraining.enabled", "thresholds.dynamic", "mae.enabled", "mae.stage"),
    *("schedule.learning_rate", "optimizer.slow_factor", "mirror"),
    *("discriminators.backbone", "discriminators.encoder", "discriminators.decoder"),
)


def migrated_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """`teacher.looks` marks settings of format 1. What has come since is turned off in them."""
    teacher = settings.get("teacher")
    if not isinstance(teacher, dict) or "looks" not in teacher:
        return settings
    teacher = dict(teacher)
    teacher = {"tta": teacher.pop("looks") != "whole", "second_opinion": "none", "mosaic": 0} | teacher
    mae = {"mae": {"stage": True} | settings["mae"]} if isinstance(settings.get("mae"), dict) else {}
    return settings | {"teacher": teacher} | mae


def migrated_record(record: dict[str, Any]) -> dict[str, Any]:
    record = record if record["format_version"] > 1 else _from_format_1(record)
    if "val_share" in record["requested"]:
        return record
    # This run held nothing out, and left out the videos among its target's images. Its rates were numbers by default.
    rates = {flag: value for flag, value in by_flag(record["requested"]).items() if flag.endswith(".learning_rate")}
    kept = record.get("kept_defaults", {}) | rates | {"target_options.frame_rate": 0}
    return record | {"requested": record["requested"] | {"val_share": None, "labeller": None}, "kept_defaults": kept}


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    requested = migrated_settings(record["requested"]) | {"mirror": True}  # always, before there was an option
    if "teacher" in requested and (looks := record["requested"]["teacher"].get("looks")):
        logger.info("This run's --teacher.looks %s is now --teacher.tta %s.", looks, str(looks != "whole").lower())
    kept = {flag: value for flag, value in by_flag(requested).items() if flag in _CHANGED_DEFAULTS}
    resolved = migrated_settings(record["resolved"])
    return record | {"requested": requested, "resolved": resolved, "kept_defaults": kept, "format_version": 2}


def migrated_state(state: dict[str, Any]) -> dict[str, Any]:
    """The choice that format 1's score made is left without a verdict, so that the judge looks at it again."""
    selector = state.get("selector")
    if selector is None or "anchors" not in selector:
        return state
    step = None if selector["chosen"] == "the source detector" else selector["chosen_step"]
    return state | {
        "selector": {
            "chosen_step": step,
            "steps": selector["steps"],
            "stopped": selector["stopped"],
            "misses": selector["misses"],
        }
    }
