"""What a stage does with the target before its first step: the labeller's pass, the survey and the labelling pass."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from hf_daod import distributed
from hf_daod.batches.loader import stream_seed
from hf_daod.core.files import file_digest, remove_drafts
from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import RunFolder
from hf_daod.inference.passes import Passes
from hf_daod.method import Method
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.storage import load_for_inference
from hf_daod.pseudo_labels.labeller import LabelledTarget, labeller_inputs
from hf_daod.pseudo_labels.labelling import Reading, label_by_ensemble
from hf_daod.runs.options import RunOptions
from hf_daod.runs.record import RunRecord
from hf_daod.selection.sampling import calibration_size
from hf_daod.selection.survey import Survey, SurveyOptions
from hf_daod.selection.survey_file import load_survey, read_facts, save_survey
from hf_daod.selection.surveyor import Surveyor
from hf_daod.shared_work import SharedWork


def with_labeller(
    recipe: RunOptions, record: RunRecord, folder: RunFolder, target: Dataset, device: torch.device
) -> Dataset:
    if recipe.labeller is None:
        return target
    place = "cpu" if device.type == "cpu" else str(device)  # Accelerate numbers the CPU too
    load = partial(load_for_inference, recipe.labeller, recipe.attention, place, record.classes, "--labeller")
    work = SharedWork.open(folder.labels, labeller_inputs(asdict(record)))
    return LabelledTarget(target, load, record.classes, recipe.class_map, work, recipe.workers)


@dataclass
class BeforeTeaching:
    recipe: RunOptions
    record: RunRecord
    folder: RunFolder
    stage: str
    datasets: Mapping[str, Dataset]  # that the stage reads
    method: Method
    source: Callable[[], Detector]  # loads the detector that teaching must beat
    preprocessing: Preprocessing
    bf16: bool
    workers: int

    @cached_property
    def _reading(self) -> Reading:
        recipe, record = self.recipe, self.record
        return Reading(
            stream_seed((recipe.seed, record.steps_before(self.stage)), "target"),
            record.steps[self.stage] * recipe.batch_size,
            distributed.world_size() if recipe.separate_shards else 1,
            record.inputs["target"].parts if "target" in record.inputs else None,
        )

    def _needs_new_survey(self, done: int) -> bool:
        """Every later sitting reads the same file, until a trial run is made much longer."""
        remove_drafts(self.folder.stages)  # the file is seldom written, so no later write would clear them
        if not (path := self.folder.survey(self.stage)).exists():
            return True
        facts = read_facts(path)
        if not done and facts["chosen"].get("second_opinion") == "unavailable":  # the user may have mended that
            return True
        return calibration_size(self._reading.images) >= 2 * calibration_size(facts["training_images"])

    def _survey(self, options: SurveyOptions, done: int) -> Survey:
        path, recipe, record = self.folder.survey(self.stage), self.recipe, self.record
        kept = self.folder.passes(self.stage) if recipe.passes is None else Path(recipe.passes).expanduser()
        passes = Passes(self.bf16, SharedWork(kept))
        if distributed.on_main(partial(self._needs_new_survey, done)):
            given = options, self.source(), self.preprocessing, self.datasets, self._reading, recipe.seed, record.mirror
            survey = Surveyor(*given, self.method.keeps_source, passes, self.workers).take()
            distributed.on_main(lambda: save_survey(replace(survey, step=done * path.exists()), path))
        return load_survey(path, options, self.source(), self.preprocessing, passes)

    def run(self, is_judged: bool, done: int) -> Survey | None:
        """`done` counts the steps that the stage has taken in earlier sittings."""
        target, options = self.datasets["target"], self.method.survey_options or SurveyOptions()
        if isinstance(target, LabelledTarget) and self.method.survey_options is not None:
            target.label_what_is_read(self._reading)
        survey = self._survey(options, done) if is_judged or options.needs_survey else None
        if isinstance(target, LabelledTarget):
            target.release()
        if survey is not None and options.lets_vote(survey.ensemble):
            voters = distributed.on_main(partial(file_digest, self.folder.survey(self.stage)))
            work = SharedWork.open(self.folder.pseudo_labels(self.stage), voters)
            label_by_ensemble(survey.ensemble, target, self._reading, work, self.workers)
        return survey
