"""A whole run: check everything, begin or resume, train, and hand over the results."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import rich

from hf_daod import distributed
from hf_daod.core.errors import UserError
from hf_daod.core.interrupts import on_signals, stop_now
from hf_daod.core.ownership import place_around
from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import START, RunFolder
from hf_daod.core.terminal import printable
from hf_daod.data.tiles import with_tiles
from hf_daod.evaluation.tables import score_table
from hf_daod.inference.visibility import Visibility, queries_of
from hf_daod.models import runtime
from hf_daod.models.detector import Detector
from hf_daod.models.storage import family_at, load_model, recorded_tile
from hf_daod.recipe.config import Recipe
from hf_daod.recipe.credits import describe_method, method_changes
from hf_daod.reporting.card import write_card
from hf_daod.reporting.facts import further_scores, gain_note, next_step, old_domain_note, score_columns
from hf_daod.reporting.report.writing import write_report
from hf_daod.reporting.upload import check_access, push
from hf_daod.runs.accelerator import checked_accelerator, uses_bf16
from hf_daod.runs.create_or_resume import begin_or_continue
from hf_daod.runs.inputs.datasets import NO_OBJECTS, ROLES, as_trained_on, leaked_images, open_data, with_classes
from hf_daod.runs.lengths import stage_steps
from hf_daod.runs.migrations import migrated_summary
from hf_daod.runs.own_files import OwnFiles
from hf_daod.runs.record import RunRecord, locked
from hf_daod.runs.stages import Stages
from hf_daod.runs.summary import stage_before, summarise

logger = logging.getLogger(__name__)


def _hand_over(
    recipe: Recipe, stages: Stages, setup: dict[str, Any], leaked: dict[str, list[str]], unseen: list[str]
) -> None:
    first, folder, datasets = stage_before(stages.recipe, stages.record), stages.folder, stages.datasets
    after, preprocessing = stages.load(last := list(stages.record.steps)[-1])
    method = describe_method(recipe, stages.record.results[last]["chosen"])
    summary = summarise(stages.recipe, stages.record, datasets, method, setup, after, leaked)
    summary |= {"tile": stages.tile, "unseen_objects": unseen}
    with OwnFiles(folder).writing() as draft:
        write_card(summary, draft.model)
    if recipe.report:
        with OwnFiles(folder).writing() as draft:
            shown = {role: with_tiles(dataset, stages.tile) for role, dataset in datasets.items()}
            write_report(folder, summary, stages.load(first)[0] if first else None, after, preprocessing, shown, draft)
    else:
        OwnFiles(folder).remove(folder.report, folder.picture)  # a shorter run's would describe other weights
    with OwnFiles(folder).writing() as draft:  # last, since it marks the run as finished
        draft.summary.write_text(json.dumps(summary, indent=1), encoding="utf-8")


def _unseen_objects(stages: Stages) -> list[str]:
    stock, preprocessing = load_model(stages.folder.stage(START))
    visibilities = (Visibility.of(dataset, preprocessing, queries_of(stock)) for dataset in stages.datasets.values())
    return [note for own in visibilities for note in own.warn()]


def _show(summary: dict[str, Any], folder: RunFolder) -> None:
    if columns := score_columns(summary):
        rich.print(score_table(columns, summary["gain"]))
    if summary["gain"]:
        print(gain_note(summary))
    for title, scores in further_scores(summary).items():
        print(printable(f"{title}: {scores}"))
    if summary["selection"]["mode"] == "auto":
        print(printable(summary["selection"]["reason"]))
    for note in filter(None, (*summary["unseen_objects"], old_domain_note(summary), next_step(summary))):
        print(printable(note))
    for title, path in (("Model", folder.model), ("Report", folder.report), ("Before and after", folder.picture)):
        if path.exists():
            print(f"{title}: {path}")


def _family_and_tile(recipe: Recipe, has_trained: bool, folder: RunFolder) -> tuple[type[Detector] | None, int | None]:
    """A run that has trained goes by its own copies, since its --model may be gone."""
    if recipe.model is None:
        return None, recipe.tile or None
    copies = (folder.stage(START), folder.model) if has_trained else ()
    model = next((path for path in copies if path.exists()), recipe.model)
    return family_at(model), recorded_tile(model) if recipe.tile is None else recipe.tile or None


def _inputs_around(output: Path, recipe: Recipe, datasets: Mapping[str, Dataset]) -> dict[str, Path]:
    """By flag, the input's folder that is or holds `output`. A label file's images may lie anywhere."""
    folders = {role: list(map(Path, recipe.locations(role))) for role in (*ROLES, "model")}
    for role, dataset in datasets.items():
        folders[role.partition(" ")[0]] += dataset.image_folders()
    return {role: place for role, own in folders.items() if (place := place_around(output, own))}


def run(recipe: Recipe, objects: Mapping[str, Any] = NO_OBJECTS) -> dict[str, Any]:
    """Gives the summary. `objects` has the `datasets` objects that the recipe's locations stand for."""
    recipe.require_inputs()
    folder = RunFolder(Path(recipe.output or f"runs/{recipe.name}").expanduser())
    accelerator = checked_accelerator(recipe, recipe.batch_size, folder.path)
    stored = distributed.on_main(partial(RunRecord.read, folder))
    has_trained = distributed.on_main(lambda: stored is not None and stored.has_trained(folder))
    if stored and has_trained:
        recipe = stored.with_kept_defaults(recipe)
    family, tile = distributed.on_main(partial(_family_and_tile, recipe, has_trained, folder))
    recipe = recipe if family is None else recipe.suited_to(family)
    if recipe.push_to_hub is not None:
        distributed.on_main(partial(check_access, recipe.push_to_hub, recipe.public))
    with accelerator.local_main_process_first():  # it fills the caches
        datasets = open_data(recipe, objects)
    if recipe.source is not None and "source" not in datasets:
        recipe = recipe.with_source_in_target()
    around = distributed.on_main(partial(_inputs_around, folder.path, recipe, datasets))
    if around and not has_trained:  # what has trained there must be able to go on
        role, place = next(iter(around.items()))
        raise UserError(
            f"--output {folder.path} would lie in --{role} ({place}), and the run's files would become part of it. "
            "Choose an --output outside it."
        )
    steps = stage_steps(recipe, as_trained_on(datasets, tile))
    device = accelerator.device
    runtime.prepare(device)
    needs_kernel = family is None or family.has_deformable_attention
    attention = runtime.checked_backend(device, recipe.attention, needs_kernel)
    logger.info("The run has %s steps of %d images.", f"{sum(steps.values()):,}", recipe.batch_size)
    with locked(folder.path), on_signals(stop_now):
        record = distributed.on_main(
            partial(begin_or_continue, recipe, datasets, steps, folder, device, attention, set(around))
        )
        if not all(distributed.gather(folder.record.exists())):
            raise UserError(f"--output {folder.path} must be on a file system that all machines share.")
        resolved = record.resolve(recipe)
        if changes := method_changes(resolved):
            logger.info("This run is a variant of %s, with %s.", recipe.title or recipe.name, ", ".join(changes))
        if distributed.on_main(folder.summary.exists):
            logger.info("%s holds this run, and it is finished. A larger --steps would continue it.", folder.path)
        else:
            matched = with_classes(recipe, datasets, tuple(record.classes))
            bf16 = uses_bf16(recipe, device, record.gains_from_bf16)
            setup = {"device": device.type, "processes": accelerator.num_processes}
            setup |= {"precision": "bf16" if bf16 else "float32", "attention": attention if needs_kernel else None}
            stages = Stages(replace(resolved, attention=attention), record, folder, matched, accelerator, bf16, tile)
            unseen = distributed.on_main(partial(_unseen_objects, stages))
            leaked = distributed.on_main(partial(leaked_images, matched))
            accelerator.init_trackers(folder.logs.name)
            try:
                stages.run()
            finally:
                for tracker in accelerator.trackers:
                    tracker.finish()
            distributed.on_main(partial(_hand_over, resolved, stages, setup, leaked, unseen))
        summary = distributed.on_main(lambda: json.loads(folder.summary.read_bytes()))
        distributed.on_main(partial(_show, migrated_summary(summary), folder))
        if (repo := recipe.push_to_hub) is not None:
            distributed.on_main(lambda: print(f"Uploaded: {push(folder.model, repo, recipe.public)}"))
    return summary
