"""Runs a recipe's stages from wherever its checkpoints left off."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_daod import distributed
from hf_daod.batches.loader import Loader
from hf_daod.core.files import atomic
from hf_daod.core.records import Dataset
from hf_daod.core.run_folder import LAST, START, RunFolder
from hf_daod.evaluation.scoring import precision_recall, score
from hf_daod.evaluation.tables import as_json
from hf_daod.inference.validation import truths_and_detections
from hf_daod.label_free.calibration_set import Probe
from hf_daod.label_free.selection import Selector
from hf_daod.method import Method
from hf_daod.models.detector import Detector, Execution
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.models.storage import load_model, save_model
from hf_daod.recipe.config import Recipe, Stage
from hf_daod.recipe.processes import uses_bf16
from hf_daod.recipe.record import RunRecord
from hf_daod.recipe.summary import stage_before
from hf_daod.training.checkpoints import Checkpoint, Checkpoints
from hf_daod.training.learner import Learner, explaining_memory
from hf_daod.training.metrics_log import Journal
from hf_daod.training.trainer import Incidents, Span, Trainer

logger = logging.getLogger(__name__)

_MOST_PROBE_IMAGES = 64


def export(detector: Detector, preprocessing: Preprocessing, folder: Path) -> None:
    with atomic(folder) as draft:
        save_model(detector.stock, preprocessing, draft)


@dataclass
class Stages:
    recipe: Recipe  # resolved
    record: RunRecord
    folder: RunFolder
    datasets: Mapping[str, Dataset]  # with the detector's classes
    accelerator: Any

    def result_of(self, stage: str) -> Path:
        return self.folder.model if stage == list(self.record.steps)[-1] else self.folder.stage(stage)

    def load(self, stage: str, dropout: float = 0.0, from_scratch: bool = False) -> tuple[Detector, Preprocessing]:
        """The detector that a stage left, on the device."""
        recipe = self.recipe
        stock, preprocessing = load_model(self.result_of(stage))
        execution = Execution(recipe.attention, recipe.compile, recipe.activation_checkpointing)
        return Detector(stock, dropout, from_scratch, execution).to(self.accelerator.device).eval(), preprocessing

    def _validate(
        self, method: Method, preprocessing: Preprocessing, cancelled: Callable[[], bool]
    ) -> dict[str, float]:
        values = {}
        detectors = {"student": method.student}
        if method.exported is not method.student:
            detectors = (detectors if self.recipe.evaluate_student else {}) | {"teacher": method.exported}
        for role, detector in detectors.items():
            truths, found = truths_and_detections(detector.eval(), preprocessing, self.datasets["val"], cancelled)
            if not truths:
                return {}
            values[f"val/{role}_AP50"] = score(truths, found, detector.classes, self.recipe.score_classes).AP50
        if method.pseudo_label_threshold is not None:
            quality = precision_recall(truths, found, detector.classes, method.pseudo_label_threshold)
            values |= {f"val/pseudo_label_{k}": v for k, v in zip(("precision", "recall", "F1"), quality, strict=True)}
        return values

    def _conclude(self, stage: str, **facts: Any) -> None:
        """Score the folder that a stage left, and record the stage as done."""
        if "val" in self.datasets:
            with explaining_memory():
                truths, found = truths_and_detections(*self.load(stage), self.datasets["val"])
            facts["scores"] = as_json(score(truths, found, self.record.classes, self.recipe.score_classes))
            if stage != START or self.recipe.model is not None:
                logger.info(
                    "AP50 %s: %.1f", "at the start" if stage == START else f"after {stage}", facts["scores"]["AP50"]
                )
        self.record.results[stage] = facts
        distributed.on_main(partial(self.record.write, self.folder, self.recipe))

    def _train(self, stage: Stage, previous: str, checkpoints: Checkpoints, checkpoint: Checkpoint | None) -> None:
        recipe, record, device = self.recipe, self.record, self.accelerator.device
        names = list(record.steps)
        first = sum(record.steps[name] for name in names[: names.index(stage.name)])
        from_scratch = previous == START and recipe.model is None and not recipe.detector.pretrained
        detector, preprocessing = self.load(previous, stage.schedule.dropout, from_scratch)
        torch.manual_seed(recipe.seed + first)  # for the method's extra heads
        method = stage.method(detector, preprocessing)
        workers = (1 if device.type == "cpu" else 8) if recipe.workers is None else recipe.workers
        before = record.results[previous]
        trainer = Trainer(
            Learner(self.accelerator, method, recipe.optimizer, uses_bf16(recipe, device)),
            Loader(
                {stream: self.datasets[stream] for stream in stage.streams},
                method.views,
                preprocessing,
                recipe.batch_size,
                (recipe.seed, first),
                device,
                recipe.accumulation,
                workers,
                recipe.separate_shards,
            ),
            stage.schedule,
            Span(stage.name, first, record.steps[stage.name], record.horizon[stage.name]),
            recipe,
            Journal(
                self.folder.metrics, self.accelerator, (checkpoint.state if checkpoint else before)["journal_length"]
            ),
            checkpoints,
            Incidents(**before["incidents"]),
            partial(self._validate, method, preprocessing) if "val" in self.datasets else None,
        )
        if "target" in stage.streams:
            # As many images as an eighth of the stage's own, so that comparing never costs more than training.
            count = min(_MOST_PROBE_IMAGES, max(4, record.horizon[stage.name] * recipe.batch_size // 8))
            trainer.probe = Probe(self.datasets["target"], preprocessing, count, recipe.seed, device, self.folder.probe)
            if recipe.select == "auto" and stage.name == names[-1]:
                source = stage_before(recipe, record) or START
                trainer.selector = Selector(
                    trainer.probe, lambda: self.load(source)[0], first, record.steps.get(source, 0)
                )
        if checkpoint is None:
            trainer.begin()
        else:
            trainer.resume(checkpoint)
        trainer.run()
        facts: dict[str, Any] = {
            "steps": trainer.done,
            "chosen": trainer.chosen,
            "incidents": asdict(trainer.incidents),
        }
        if trainer.selector is not None:
            if trainer.selector.state.objection:  # the score can be wrong, and then the user needs this one
                distributed.on_main(partial(export, method.exported, preprocessing, self.folder.stage(LAST)))
            else:
                distributed.on_main(partial(shutil.rmtree, self.folder.stage(LAST), ignore_errors=True))
            facts["selection"] = trainer.selector.conclude(method.exported)
        distributed.on_main(partial(export, method.exported, preprocessing, self.result_of(stage.name)))
        length = distributed.on_main(lambda: trainer.journal.length)
        self._conclude(stage.name, journal_length=length, **facts)

    def run(self) -> None:
        if START not in self.record.results:
            self._conclude(START, journal_length=0, incidents=asdict(Incidents()))
        checkpoints = Checkpoints(self.folder.checkpoints, self.recipe.keep_checkpoints)
        previous = START
        for stage in self.recipe.plan():
            if stage.name not in self.record.results:
                latest = distributed.on_main(checkpoints.latest)
                self._train(
                    stage, previous, checkpoints, latest if latest and latest.state["stage"] == stage.name else None
                )
                self.accelerator.free_memory()
            previous = stage.name
