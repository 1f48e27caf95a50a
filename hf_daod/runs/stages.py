"""Runs a recipe's stages from wherever its checkpoints left off."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_daod import distributed
from hf_daod.batches.loader import Loader
from hf_daod.core.records import Annotations, Dataset, Detections
from hf_daod.core.run_folder import LAST, START, RunFolder
from hf_daod.evaluation.comparison import compare
from hf_daod.evaluation.scenes import scenes_of
from hf_daod.evaluation.scoring import limit_for, score
from hf_daod.evaluation.tables import as_json
from hf_daod.inference.validation import truths_and_detections
from hf_daod.method import Method
from hf_daod.models.detector import Detector, Execution
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.storage import load_detector, save_model
from hf_daod.runs.before_teaching import BeforeTeaching, with_labeller
from hf_daod.runs.export_choice import ExportChoice
from hf_daod.runs.inputs.datasets import as_trained_on
from hf_daod.runs.lengths import tell_length
from hf_daod.runs.migrations import migrated_checkpoint
from hf_daod.runs.options import RunOptions
from hf_daod.runs.own_files import OwnFiles
from hf_daod.runs.plan import Stage
from hf_daod.runs.record import RunRecord
from hf_daod.runs.summary import stage_before
from hf_daod.runs.validation import Validation
from hf_daod.selection.judge import Judge, needed_nms
from hf_daod.selection.selector import Selector
from hf_daod.selection.survey import Survey
from hf_daod.shared_work import SharedWork
from hf_daod.training.checkpoints import Checkpoint, Checkpoints
from hf_daod.training.learner import Learner, explaining_memory
from hf_daod.training.metrics_log import MetricsLog
from hf_daod.training.trainer import Check, Incidents, Span, Trainer

logger = logging.getLogger(__name__)


def export(detector: Detector, preprocessing: Preprocessing, folder: RunFolder, place: Path) -> None:
    with OwnFiles(folder).writing() as draft:
        save_model(detector.stock, preprocessing, draft.path / place.relative_to(folder.path))


def _under_new_survey(checkpoint: Checkpoint, method: Method) -> Checkpoint:
    """A trial's norms give way to those that `method` has just taken, and its choice is judged again."""
    norms = {f"method/{name}": own.clone() for name, own in method.named_buffers() if ".running_" in name}
    choice = checkpoint.state.get("selector")
    if choice and choice["chosen_step"] is not None:
        norms |= {
            f"selected/{name}": own.clone() for name, own in method.exported.named_buffers() if ".running_" in name
        }
    state = checkpoint.state | {"selector": choice and {"chosen_step": choice["chosen_step"]}}
    return replace(checkpoint, state=state, replaced=norms)


@dataclass
class Stages:
    recipe: RunOptions  # resolved
    record: RunRecord
    folder: RunFolder
    datasets: Mapping[str, Dataset]  # with the detector's classes
    accelerator: Any
    bf16: bool
    tile: int | None = None

    def _as_trained_on(self) -> dict[str, Dataset]:
        datasets = as_trained_on(self.datasets, self.tile, self.record.whole_target)
        if "target" in datasets:
            given = self.recipe, self.record, self.folder, datasets["target"], self.accelerator.device
            datasets["target"] = with_labeller(*given)
        return datasets

    def result_of(self, stage: str) -> Path:
        return self.folder.model if stage == list(self.record.steps)[-1] else self.folder.stage(stage)

    def load(self, stage: str, dropout: float = 0.0, from_scratch: bool = False) -> tuple[Detector, Preprocessing]:
        """The detector that a stage left, on the device."""
        recipe = self.recipe
        execution = Execution(recipe.attention, recipe.compile, recipe.activation_checkpointing, recipe.cuda_graphs)
        detector, preprocessing = load_detector(self.result_of(stage), dropout, from_scratch, execution)
        return detector.to(self.accelerator.device), preprocessing

    @property
    def _scoring(self) -> tuple[Sequence[str], Sequence[str] | None, int | None]:
        return self.record.classes, self.recipe.score_classes, limit_for(bool(self.tile))

    def _gain(self, truths: Sequence[Annotations], found: Sequence[Detections]) -> dict[str, Any] | None:
        """On --val, over the detector that the run's is compared with."""
        if (before := stage_before(self.recipe, self.record)) is None:
            return None
        val, classes = self.datasets["val"], self._scoring
        _, earlier = truths_and_detections(*self.load(before), val)
        return distributed.on_main(lambda: compare(truths, found, earlier, scenes_of(val, val.size), *classes))

    def _conclude(self, stage: str, **facts: Any) -> None:
        """Score the folder that a stage left, and record the stage as done."""
        scores = {}
        for role in (role for role in self.datasets if role.startswith("val")):
            truths, found = truths_and_detections(*self.load(stage), self.datasets[role])
            scores[role] = as_json(score(truths, found, *self._scoring))
            if role == "val" and stage == list(self.record.steps)[-1]:
                facts["gain"] = self._gain(truths, found)
        facts["further_scores"] = {role: own for role, own in scores.items() if role != "val"}
        if scores:
            facts["scores"] = scores["val"]
            if stage != START or self.recipe.model is not None:
                moment = "at the start" if stage == START else f"after {stage}"
                logger.info("AP50 %s: %.1f", moment, facts["scores"]["AP50"])
        self.record.results[stage] = facts
        distributed.on_main(partial(self.record.write, self.folder))

    @property
    def _source_stage(self) -> str:
        """Its result is the detector that teaching must beat: the run's own source detector, or else the given one."""
        return next(iter(self.record.steps)) if self.recipe.trains_classes else START

    def _source(self) -> Detector:
        return self.load(self._source_stage)[0]

    def _hand_on(
        self, stage: str, method: Method, selector: Selector | None, survey: Survey | None, preprocessing: Preprocessing
    ) -> Any:
        """Export a stage's result. Gives the account of the choice, if there was one."""

        def write(detector: Detector, place: Path) -> None:
            if detector is method.exported:  # the papers' detectors are scored without NMS
                suppresses = method.survey_options is not None and method.survey_options.tta
                detector.nms = needed_nms(detector.eval(), survey.calibration) if survey and suppresses else None
            distributed.on_main(partial(export, detector, preprocessing, self.folder, place))

        detector, selection = method.exported, None
        detector.threshold = detector.default_threshold
        if survey is not None and (selector is None or selector.state.objection):
            detector.threshold = Judge(survey, self._source()).examine(detector.eval()).threshold
        if selector is not None:
            if selector.state.objection:  # the judge can be wrong, and then the user needs this one
                write(detector, self.folder.stage(LAST))
            else:
                distributed.on_main(partial(OwnFiles(self.folder).remove_model, self.folder.stage(LAST)))
            detector, selection = selector.conclude(detector, self._source())
        write(detector, self.result_of(stage))
        return selection

    def _train(
        self,
        stage: Stage,
        previous: str,
        datasets: Mapping[str, Dataset],
        checkpoints: Checkpoints,
        checkpoint: Checkpoint | None,
    ) -> None:
        recipe, record, device = self.recipe, self.record, self.accelerator.device
        first = record.steps_before(stage.name)
        from_scratch = previous == START and recipe.model is None and not recipe.detector.pretrained
        detector, preprocessing = self.load(previous, stage.schedule.dropout, from_scratch)
        if previous == START and recipe.trains_classes and detector.is_untrained:
            logger.info("The model's backbone has never been trained, so all of it trains, with live batch norm.")
            detector, _ = self.load(previous, stage.schedule.dropout, from_scratch=True)
        if detector.from_scratch and recipe.activation_checkpointing:
            logger.info("--activation_checkpointing leaves out the backbone while its batch norm is live.")
        torch.manual_seed(recipe.seed + first)  # for the method's extra heads
        method = stage.method(detector, preprocessing)
        checkpoint = checkpoint and migrated_checkpoint(checkpoint, self.datasets)
        workers = (1 if device.type == "cpu" else 8) if recipe.workers is None else recipe.workers
        if checkpoint is None:
            images = record.steps[stage.name] * recipe.batch_size
            labels = method.survey_options is not None and method.survey_options.tta
            labelled = min(images, datasets["target"].size or images) if labels else 0
            tell_length(stage.name, method, preprocessing, images, labelled, recipe.batch_size, self.bf16)
        survey, selector, selects = None, None, recipe.select == "auto" and stage.name == list(record.steps)[-1]
        if "target" in stage.streams:
            read = {stream: datasets[stream] for stream in stage.streams}
            preparation = BeforeTeaching(
                recipe, record, self.folder, stage.name, read, method, self._source, preprocessing, self.bf16, workers
            )
            survey = preparation.run(selects, checkpoint.state["done"] if checkpoint else 0)
        if survey is not None:
            method.begin(survey)
            if checkpoint and checkpoint.state["done"] <= survey.step > 0:
                checkpoint = _under_new_survey(checkpoint, method)
            if selects:
                source_step = record.steps.get(self._source_stage, 0)
                selector = Selector(lambda: Judge(survey, self._source()), first, source_step)
        steps = record.steps[stage.name]
        checks: list[Check] = [] if selector is None else [ExportChoice(selector, method, steps)]
        if "val" in self.datasets:
            val, has_external = self.datasets["val"], bool(recipe.labeller or recipe.pseudo_labels)
            checks.append(Validation(recipe, method, preprocessing, val, recipe.score_classes, steps, has_external))
        before = record.results[previous]
        logged = (checkpoint.state if checkpoint else before)["journal_length"]
        trainer = Trainer(
            Learner(self.accelerator, method, recipe.optimizer, self.bf16),
            Loader(
                {stream: datasets[stream] for stream in method.views},
                {stream: replace(view, mirror=view.mirror and record.mirror) for stream, view in method.views.items()},
                preprocessing,
                recipe.batch_size,
                (recipe.seed, first),
                device,
                recipe.accumulation,
                workers,
                recipe.separate_shards,
            ),
            stage.schedule.for_family(detector.learning_rate),
            Span(stage.name, first, steps, record.horizon[stage.name]),
            recipe,
            MetricsLog(self.folder.metrics, self.accelerator, logged),
            checkpoints,
            Incidents(**before["incidents"]),
            checks,
        )
        trainer.run(checkpoint)
        facts = {
            "steps": trainer.done,
            "trained_on": list(method.views),
            "chosen": survey.chosen if survey else {},
            "keeps_source": method.keeps_source or (recipe.source is not None and "source" not in self.datasets),
            "incidents": asdict(trainer.incidents),
        }
        facts["selection"] = self._hand_on(stage.name, method, selector, survey, preprocessing)
        length = distributed.on_main(lambda: trainer.metrics.length)
        self._conclude(stage.name, journal_length=length, **facts)
        distributed.on_main(SharedWork(self.folder.passes(stage.name)).remove)

    @explaining_memory()
    def run(self) -> None:
        datasets = self._as_trained_on()
        if START not in self.record.results:
            self._conclude(START, journal_length=0, incidents=asdict(Incidents()))
        for name, facts in list(self.record.results.items()):
            if "val" in self.datasets and "scores" not in facts:  # --val has changed
                self._conclude(name, **facts)
        checkpoints = Checkpoints(self.folder.checkpoints, self.recipe.keep_checkpoints)
        previous = START
        for stage in self.recipe.plan():
            if stage.name not in self.record.results:
                latest = distributed.on_main(checkpoints.latest)
                own = latest if latest and latest.state["stage"] == stage.name else None
                self._train(stage, previous, datasets, checkpoints, own)
                self.accelerator.free_memory()
            previous = stage.name
