"""Begins a run in its folder, or takes up the one that is there."""

import copy
from collections.abc import Collection
from dataclasses import asdict

import torch

from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import START, RunFolder
from hf_daod.inference.padding import PaddingTrial
from hf_daod.inference.tiled import finds_large_objects
from hf_daod.inference.visibility import Visibility
from hf_daod.models.detector import Execution
from hf_daod.models.families.catalog import as_detector
from hf_daod.runs.accelerator import gains_from_bf16, uses_bf16
from hf_daod.runs.inputs import fingerprints
from hf_daod.runs.inputs.changes import follow_inputs
from hf_daod.runs.inputs.datasets import as_trained_on, source_classes, taught_classes, usual_image_size, with_classes
from hf_daod.runs.inputs.detector import first_detector
from hf_daod.runs.inputs.mirroring import mirrors_by_answers, mirrors_by_names
from hf_daod.runs.lengths import epoch_steps
from hf_daod.runs.migrations import migrate_files
from hf_daod.runs.options import RunOptions
from hf_daod.runs.own_files import OwnFiles
from hf_daod.runs.plan import Scale
from hf_daod.runs.record import RunRecord
from hf_daod.runs.stages import export
from hf_daod.training.checkpoints import FORMAT_VERSION
from hf_daod.training.learner import explaining_memory
from hf_daod_kernels import Backend


@explaining_memory()
def _begin(
    recipe: RunOptions,
    datasets: dict[str, Dataset],
    steps: dict[str, int],
    folder: RunFolder,
    device: torch.device,
    attention: Backend,
) -> RunRecord:
    classes = source_classes(recipe, datasets["source"]) if recipe.trains_classes else recipe.classes
    detector, preprocessing = first_detector(
        recipe, classes or (), recipe.seed, recipe.trains_classes, taught_classes(recipe, datasets)
    )
    last = recipe.plan()[-1]
    seen = as_trained_on(datasets, preprocessing.tile)
    image = usual_image_size(seen[last.streams[-1]], preprocessing)
    scale = Scale(steps[last.name], epoch_steps(last, seen, recipe.batch_size), image)
    record = RunRecord.begin(recipe, steps, scale, detector.classes)
    # What the options can't tell must fail now, or the corrected command would count as another run.
    datasets |= with_classes(recipe, datasets, detector.classes)
    for role in ("source", "target_labels") if recipe.tile != 0 else ():
        if role in datasets and (visibility := Visibility.of(datasets[role], preprocessing)).is_blind:
            raise UserError(f"--{role}: {visibility.notes[0]} To train on the whole images even so, give --tile 0.")
    teachers = [stage.method(detector, preprocessing).survey_options for stage in record.resolve(recipe).plan()]
    for flag in ("pseudo_labels", "labeller"):
        if getattr(recipe, flag) is not None and not any(teachers):
            raise UserError(f"{recipe.name} has no teacher to merge --{flag} with. Use adapt.")
    record.gains_from_bf16 = gains_from_bf16(detector)
    record.mirror = mirrors_by_names(recipe.mirror, detector.classes)
    asks_of_mirror = record.mirror and recipe.mirror == "auto" and recipe.model is not None
    asks_of_size = preprocessing.tile is not None and "target" in datasets and recipe.model is not None
    if asks_of_mirror or asks_of_size or not detector.is_padding_known:
        asked = as_detector(copy.deepcopy(detector.stock), execution=Execution(attention)).to(device).eval()
        asked.prepare_for(preprocessing)
        familiar = seen["source" if "source" in datasets else "target"]
        if not detector.is_padding_known:
            PaddingTrial(asked, preprocessing).settle(familiar)
            detector.record_padding(asked.padding)
        if asks_of_size:
            record.whole_target = finds_large_objects(asked, preprocessing, datasets["target"])
        if asks_of_mirror:
            bf16 = uses_bf16(recipe, device, record.gains_from_bf16)
            record.mirror = mirrors_by_answers(asked, preprocessing, familiar, recipe.seed, bf16)
    export(detector, preprocessing, folder, folder.stage(START))
    return record


def begin_or_continue(
    recipe: RunOptions,
    datasets: dict[str, Dataset],
    steps: dict[str, int],
    folder: RunFolder,
    device: torch.device,
    attention: Backend,
    unwatched: Collection[str],
) -> RunRecord:
    """`unwatched` are the flags of inputs that hold the run's own files, and so change with it."""
    record, own = RunRecord.read(folder), OwnFiles(folder)
    stored = asdict(record) if record else {}
    own.remove_drafts()
    prints = {role: fingerprints.of_dataset(dataset) for role, dataset in datasets.items()}
    prints |= fingerprints.of_files(recipe.model, recipe.pseudo_labels, recipe.labeller)
    prints = {role: each for role, each in prints.items() if role not in unwatched}
    if record and record.has_trained(folder):
        record.continue_as(recipe, steps, folder)
        follow_inputs(record, prints, datasets, folder)
        if record.trained_to_the_end and folder.summary.exists():
            return record
        migrate_files(folder, stored)
        record.format_version = FORMAT_VERSION
        own.vacate(folder.summary)  # it marks a finished run
    else:
        if record:
            migrate_files(folder, stored)
        before, record = record, _begin(recipe, datasets, steps, folder, device, attention)
        record.inputs = prints
        if before is None or before.identity != record.identity:
            for name in steps:
                folder.survey(name).unlink(missing_ok=True)
    record.write(folder)
    record.write_config(folder, recipe)
    return record
