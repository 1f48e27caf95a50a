"""A whole run: check everything, begin or resume, train, and hand over the results."""

import json
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import rich

from hf_daod import distributed
from hf_daod.core.errors import UserError
from hf_daod.core.files import write_text
from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import START, RunFolder
from hf_daod.evaluation.tables import score_table
from hf_daod.models import runtime
from hf_daod.recipe import inputs
from hf_daod.recipe.config import Recipe, Scale
from hf_daod.recipe.lengths import epoch_steps, stage_steps
from hf_daod.recipe.processes import checked_accelerator, uses_bf16
from hf_daod.recipe.record import RunRecord, locked
from hf_daod.recipe.stages import Stages, export
from hf_daod.recipe.start import first_detector
from hf_daod.recipe.summary import stage_before, summarise
from hf_daod.reporting.card import write_card
from hf_daod.reporting.facts import score_columns
from hf_daod.reporting.report.writing import write_report
from hf_daod.reporting.upload import check_access, push

logger = logging.getLogger(__name__)


def _begin_or_continue(
    recipe: Recipe, datasets: dict[str, Dataset], steps: dict[str, int], folder: RunFolder
) -> RunRecord:
    record = RunRecord.read(folder)
    # A run that failed before it saved any training holds nothing, and must not stand in the way of its correction.
    if record and (record.results.keys() - {START} or any(folder.checkpoints.glob("step-*"))):
        record.continue_as(recipe, steps, folder)
        if list(steps)[-1] not in record.results:
            folder.summary.unlink(missing_ok=True)  # it marks a finished run
    else:
        classes = inputs.source_classes(recipe, datasets["source"]) if recipe.trains_classes else ()
        detector, preprocessing = first_detector(recipe, classes, recipe.seed)
        last = recipe.plan()[-1]
        image = inputs.usual_image_size(datasets[last.streams[-1]], preprocessing)
        scale = Scale(steps[last.name], epoch_steps(last, datasets, recipe.batch_size), image)
        record = RunRecord.begin(recipe, steps, scale, detector.classes)
        # What the options can't tell must fail now, or the corrected command would count as another run.
        datasets |= inputs.with_classes(recipe, datasets, detector.classes)
        teachers = [stage.method(detector, preprocessing).survey_options for stage in record.resolve(recipe).plan()]
        if recipe.pseudo_labels is not None and not any(teachers):
            raise UserError(
                f"{recipe.name} has no teacher to merge --pseudo_labels with. Use dru, mean_teacher or mrt."
            )
        for name in steps:
            folder.survey(name).unlink(missing_ok=True)
        export(detector, preprocessing, folder.stage(START))
    record.write(folder, recipe)
    return record


def _hand_over(stages: Stages, datasets: Mapping[str, Dataset], setup: dict[str, Any]) -> None:
    first = stage_before(stages.recipe, stages.record)
    after, preprocessing = stages.load(list(stages.record.steps)[-1])
    summary = summarise(stages.recipe, stages.record, datasets, setup, after.threshold)
    write_card(summary, stages.folder.model)
    write_report(stages.folder, summary, stages.load(first)[0] if first else None, after, preprocessing, datasets)
    write_text(stages.folder.summary, json.dumps(summary, indent=1))  # last, since it marks the run as finished


def _show(summary: dict[str, Any], folder: RunFolder) -> None:
    if columns := score_columns(summary):
        rich.print(score_table(columns))
    if summary["selection"]["mode"] == "auto":
        print(summary["selection"]["reason"])
    for title, path in (("Model", folder.model), ("Report", folder.report), ("Before and after", folder.picture)):
        if path.exists():
            print(f"{title}: {path}")


def run(recipe: Recipe) -> dict[str, Any]:
    """Gives the summary."""
    recipe.require_inputs()
    folder = RunFolder(Path(recipe.output or f"runs/{recipe.name}").expanduser())
    accelerator = checked_accelerator(recipe, recipe.batch_size, folder.path)
    if stored := distributed.on_main(partial(RunRecord.read, folder)):
        recipe = stored.with_kept_defaults(recipe)
    if recipe.push_to_hub is not None:
        distributed.on_main(partial(check_access, recipe.push_to_hub, recipe.public))
    with accelerator.local_main_process_first():  # it fills the caches
        datasets = inputs.open_data(recipe)
    steps = stage_steps(recipe, datasets)
    setup = {
        "device": accelerator.device.type,
        "processes": accelerator.num_processes,
        "precision": "bf16" if uses_bf16(recipe, accelerator.device) else "float32",
        "attention": runtime.prepare(accelerator.device, recipe.attention),
    }
    with locked(folder.path):
        record = distributed.on_main(partial(_begin_or_continue, recipe, datasets, steps, folder))
        if not all(distributed.gather(folder.record.exists())):
            raise UserError(f"--output {folder.path} must be on a file system that all machines share.")
        if distributed.on_main(folder.summary.exists):
            logger.info("%s holds this run, and it is finished. A larger --steps would continue it.", folder.path)
        else:
            matched = inputs.with_classes(recipe, datasets, tuple(record.classes))
            stages = Stages(record.resolve(recipe), record, folder, matched, accelerator)
            accelerator.init_trackers("logs")
            try:
                stages.run()
            finally:
                for tracker in accelerator.trackers:
                    tracker.finish()
            distributed.on_main(partial(_hand_over, stages, matched, setup))
        summary = distributed.on_main(lambda: json.loads(folder.summary.read_bytes()))
        distributed.on_main(partial(_show, summary, folder))
        if (repo := recipe.push_to_hub) is not None:
            distributed.on_main(lambda: print(f"Uploaded: {push(folder.model, repo, recipe.public)}"))
    return summary
