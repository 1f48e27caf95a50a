"""From each stored format to the next. No other module knows what an earlier format looked like.

A stored run keeps its own value of each option whose default has changed since, in its record's `kept_defaults`.
"""

import json
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from hf_daod.core.files import atomic, explaining_writes
from hf_daod.core.ownership import Ledger
from hf_daod.core.records import CONFIDENT, Dataset, Detections
from hf_daod.core.run_folder import RunFolder
from hf_daod.data.streams.shuffling import LANES, Lane
from hf_daod.inference.tta import Augmentation, allowed_views
from hf_daod.pseudo_labels.labeller import KNOWN, LABELS, labeller_inputs
from hf_daod.reporting.facts import by_flag
from hf_daod.reporting.upload import CARD
from hf_daod.runs.own_files import MODEL_FILES, free_name
from hf_daod.selection.survey_file import read_facts
from hf_daod.shared_work import ONLY, SharedWork
from hf_daod.training.checkpoints import Checkpoint

logger = logging.getLogger(__name__)

# The flags whose defaults are not what they were in an earlier format.
_CHANGED_DEFAULTS = (
    *("teacher.tta", "teacher.second_opinion", "teacher.mosaic", "teacher.threshold", "teacher.nms"),
    *("teacher.calibrate", "dru.masked_view", "dru.historical_loss", "dru.dynamic", "retraining.enabled"),
    *("thresholds.dynamic", "mae.enabled", "mae.stage", "source_loss", "schedule.rate_factor"),
    *("discriminators.backbone", "discriminators.encoder", "discriminators.decoder", "optimizer.slow_factor"),
)


def migrated_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A config file has no version, but only format 1 had `teacher.looks`. What has come since is turned off."""
    teacher = settings.get("teacher")
    if not isinstance(teacher, dict) or "looks" not in teacher:
        return settings
    teacher = dict(teacher)
    teacher = {"tta": teacher.pop("looks") != "whole", "second_opinion": "none", "mosaic": 0} | teacher
    return settings | {"teacher": teacher}


def _record_from_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 always mirrored, held nothing out, read no video, and had numbers as its default rates."""
    if looks := record["requested"].get("teacher", {}).get("looks"):
        logger.info("This run's --teacher.looks %s is now --teacher.tta %s.", looks, str(looks != "whole").lower())
    requested = migrated_settings(record["requested"]) | {"mirror": True, "val_share": None, "labeller": None}
    changed = ("mirror", "teacher_interval", "learning_rate")
    kept = {flag: value for flag, value in by_flag(requested).items() if flag.endswith(changed)}
    kept["target_options.frame_rate"] = 0
    resolved = migrated_settings(record["resolved"])
    return record | {"requested": requested, "resolved": resolved, "kept_defaults": kept, "inputs": {}}


def _record_from_2(record: dict[str, Any]) -> dict[str, Any]:
    """In format 2, `dru`, `mrt` and `mean_teacher` trained by what is now `adapt`."""
    kept = {flag: value for flag, value in by_flag(record["requested"]).items() if flag in _CHANGED_DEFAULTS}
    # A stage that was finished in format 1 lacks all of these.
    lacking: dict[str, Any] = {
        "trained_on": None,
        "chosen": {},
        "selection": None,
        "further_scores": {},
        "keeps_source": False,
    }
    results = {name: lacking | own for name, own in record["results"].items()}
    return record | {"kept_defaults": kept | record["kept_defaults"], "results": results}


def migrated_record(record: dict[str, Any]) -> dict[str, Any]:
    """Its `format_version` stays until `migrate_files` has been called."""
    for migrate in (_record_from_1, _record_from_2)[record["format_version"] - 1 :]:
        record = migrate(record)
    return record | {"requested": {"tile": None} | record["requested"]}


def migrate_files(folder: RunFolder, record: Mapping[str, Any]) -> None:
    if record["format_version"] == 1 and not folder.ledger.exists():
        _give_ledger(folder)
    for stage in record["steps"]:
        if record["format_version"] == 2 and (path := folder.survey(stage)).exists():
            facts = _survey_facts_of_2(record, stage) | read_facts(path)
            tensors = load_file(path)
            for head in {name.partition("/")[0] for name in tensors if name.startswith("head")}:
                tensors.setdefault(f"{head}/labels", torch.arange(len(tensors[f"{head}/votes"])))  # all had a heat map
                tensors.setdefault(f"{head}/layer", torch.tensor(0))
            with atomic(path) as draft:
                save_file(tensors, draft, {"facts": json.dumps(facts)})
    if (lines := folder.labels.with_suffix(".jsonl")).exists():
        _move_labels_of_2(lines, folder.labels, record)
        lines.unlink()


def _move_labels_of_2(lines: Path, place: Path, record: Mapping[str, Any]) -> None:
    """A heading, a line for each few images, and null at the end. The last line may be cut off."""
    with suppress(ValueError), lines.open("rb") as file:
        heading = json.loads(next(file, b""))
        work = SharedWork(place).begun(labeller_inputs(record) | {"inputs": heading["key"]})
        work.write(KNOWN, {ONLY: bytes(heading["known"])})
        for entry in filter(None, map(json.loads, file)):
            work.write(LABELS, {key: Detections.from_rows(rows).to_bytes() for key, rows in entry["images"]})


def _survey_facts_of_2(record: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """It took the target as one part, had fixed views, and took all scores as they came."""
    views = [Augmentation(), Augmentation(1, True), Augmentation(0.85), Augmentation(1.15, True)]
    views = views if by_flag(record["requested"]).get("teacher.tta") else views[:1]
    return {
        "views": list(map(astuple, allowed_views(views, record["mirror"]))),
        "training_images": record["steps"][stage] * record["requested"]["batch_size"],
    } | {"looks": [], "parts": {}, "step": 0, "threshold": CONFIDENT, "teacher_limit": None, "trust": []}


def _give_ledger(folder: RunFolder) -> None:
    """Format 1 had no ledger. Only a file's time can tell of an edit there."""
    finished = folder.summary.stat().st_mtime if folder.summary.exists() else float("inf")
    models = [place / name for place in (folder.model, *folder.stages.glob("*")) for name in (*MODEL_FILES, CARD)]
    results = [*models, folder.summary, folder.report, folder.picture]
    own = [path for path in results if path.is_file() and path.stat().st_mtime <= finished]
    for card in (path for path in own if path.name == CARD):  # copies lose their times, and a card is what people edit
        with explaining_writes(card.parent):
            logger.info("The card so far is kept as %s.", shutil.copy(card, free_name(card, "earlier")))
    Ledger(folder.ledger).enter(own + [folder.config] * folder.config.is_file())


def migrated_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """What the terminal shows of a finished run."""
    return {"further_scores": {}, "keeps_source": False, "gain": None, "unseen_objects": []} | summary


def migrated_cursor(cursor: Any, dataset: Dataset) -> Any:
    """A stream's cursor of format 1 counted in bytes and runs of row groups. That of a listing, one block, holds."""
    if not isinstance(cursor, dict) or "lanes" not in cursor or "version" in cursor:
        return cursor
    if dataset.format not in ("parquet", "webdataset"):
        return cursor | {"lanes": [lane and [lane[0], 0, *lane[2:]] for lane in cursor["lanes"]]}
    logger.info("An earlier release stopped this run: its pass over %s starts again.", dataset.name)
    return cursor | {"turn": 0, "lanes": [list(Lane())] * LANES}


def migrated_checkpoint(checkpoint: Checkpoint, datasets: Mapping[str, Dataset]) -> Checkpoint:
    state = dict(checkpoint.state)
    if checkpoint.format_version == 1 and (selector := state["selector"]):
        # Its choice is left without a verdict, so that the judge looks at it again.
        step = None if selector["chosen"] == "the source detector" else selector["chosen_step"]
        state["selector"] = {"chosen_step": step} | {key: selector[key] for key in ("steps", "stopped", "misses")}
    if checkpoint.format_version <= 2:  # which carried the cursors of DRU's kept batches along as they were
        state["positions"] = [
            [{name: [n, migrated_cursor(at, datasets[name])] for name, (n, at) in each.items()} for each in process]
            for process in state["positions"]
        ]
    return replace(checkpoint, state=state)


def unnamed_recipe(output: str | os.PathLike | None) -> str:
    """What `hf_daod.adapt` runs when it is given no recipe. That was `dru` for a run that trained before format 3."""
    folder = RunFolder(Path(output or "runs/dru").expanduser())
    with suppress(OSError, ValueError, KeyError, TypeError):  # the run says what is wrong with it
        record = json.loads(folder.record.read_bytes())
        has_trained = "dru" in record["results"] or any(folder.checkpoints.glob("step-*"))
        if record["recipe"] == "dru" and has_trained and (record["format_version"] < 3 or record["kept_defaults"]):
            return "dru"
    return "adapt"
