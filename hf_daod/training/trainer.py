"""The training loop. It knows no method by name."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from hf_daod import distributed
from hf_daod.batches.loader import Draw, Loader, Position
from hf_daod.core.errors import UserError, require
from hf_daod.label_free.constants import CHECKS
from hf_daod.label_free.selection import Selector
from hf_daod.method import Step
from hf_daod.training.checkpoints import Checkpoint, Checkpoints
from hf_daod.training.interrupts import Interrupted, stop_requests
from hf_daod.training.learner import Learner
from hf_daod.training.metrics_log import MetricsLog, progress_bar
from hf_daod.training.optimization import Schedule

logger = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 10


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    seed: int = 0
    """Decides the order of images, their augmentation, masks and new weights."""
    checkpoint_every: int | None = None
    """Steps between checkpoints, besides those by time."""
    checkpoint_minutes: float = 10
    """Minutes between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay."""
    evaluate_every: int | None = None
    """Steps between scores on --val. By default ten times a stage; 0 scores only at its end."""
    evaluate_student: bool = True
    """Score the student beside its teacher, which takes as long again."""

    def __post_init__(self) -> None:
        require(self.seed >= 0, "seed", "0 or more")
        require(self.checkpoint_every is None or self.checkpoint_every > 0, "checkpoint_every", "positive")
        require(self.checkpoint_minutes > 0, "checkpoint_minutes", "positive")
        require(self.keep_checkpoints > 0, "keep_checkpoints", "positive")
        require(self.evaluate_every is None or self.evaluate_every >= 0, "evaluate_every", "0 or more")


@dataclass(frozen=True)
class Span:
    """A stage's place in its run."""

    name: str
    first: int  # steps of the stages before it
    steps: int
    horizon: int  # its length when the run began. Schedules follow this, so that a longer run doesn't move them.


@dataclass
class Incidents:
    """What went wrong without stopping the run, over all stages."""

    skipped_steps: int = 0
    unreadable: list[str] = field(default_factory=list)


@dataclass
class Trainer:
    learner: Learner
    loader: Loader
    schedule: Schedule
    span: Span
    config: TrainerConfig
    metrics: MetricsLog
    checkpoints: Checkpoints
    incidents: Incidents = field(default_factory=Incidents)
    # Scores for the log alone. It may give up, with no scores, when the function that it is given returns true.
    validate: Callable[[Callable[[], bool]], dict[str, float]] | None = None
    selector: Selector | None = None  # None takes the last step
    done: int = 0
    # Where the draws start: first those that the method still holds, and last the next one.
    positions: list[Position] = field(default_factory=lambda: [{}])

    def save(self) -> None:
        positions = distributed.gather(self.positions) if self.loader.separate_shards else [self.positions]

        def write() -> None:
            state = {
                "stage": self.span.name,
                "done": self.done,
                "positions": positions,
                "method": self.learner.method.progress(),
                "selector": None if self.selector is None else asdict(self.selector.state),
                "incidents": asdict(self.incidents),
                "journal_length": self.metrics.length,
            }
            best = {f"selected/{name}": t for name, t in (self.selector.weights if self.selector else {}).items()}
            self.checkpoints.save(self.span.first + self.done, state, self.learner.tensors() | best)

        distributed.on_main(write)

    def begin(self) -> None:
        """In place of `resume`, at the start of a stage."""
        method = self.learner.method
        if self.selector is not None:
            self._record(self.selector.check(method.exported, 0, self.span.steps))
        if method.survey_options is not None and self.validate is not None and self.config.evaluate_every != 0:
            self._record(self.validate(lambda: False))

    def _record(self, values: dict[str, float]) -> None:
        self.metrics.record(self.span.name, self.span.first + self.done, values)

    @property
    def finished(self) -> bool:
        return self.done == self.span.steps or (self.selector is not None and self.selector.state.stopped)

    def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self.done, self.incidents = state["done"], Incidents(**state["incidents"])
        self.positions = state["positions"][distributed.rank() if self.loader.separate_shards else 0]
        self.learner.load(checkpoint.tensors("method/"), checkpoint.tensors("optimizer/"))
        if self.selector is not None:
            weights = checkpoint.tensors("selected/")
            self.selector.resume(state["selector"], weights, self.span.steps, self.learner.method.exported)
        kept = []
        for position in self.positions[:-1]:
            with closing(self.loader.draws(position)) as draws:
                kept.append(next(draws).batches)
        with self.learner.inference():
            self.learner.method.resume(state["method"], kept)
        logger.info("Resuming %s at step %d of %d.", self.span.name, self.done, self.span.steps)

    def _note_unreadable(self, draw: Draw) -> None:
        known = self.incidents.unreadable
        for reasons in distributed.gather(draw.unreadable):
            for name, reason in reasons.items():
                if name not in known:
                    logger.warning("Skipping an unreadable image. %s", reason)
                    known.append(name)
        self.loader.require_mostly_readable(known, (self.span.first + self.done) * self.loader.batch_size)

    def _step(self, draw: Draw) -> tuple[Step, bool]:
        # Dropout's generator is a function of the step, so no checkpoint needs its state.
        seed = np.random.SeedSequence([self.config.seed, self.span.first + self.done, distributed.rank()])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        step = Step(self.done, self.loader.batch_size)
        taken = self.learner.learn(draw.batches, step, self.schedule.rate_at(self.done, self.span.horizon))
        if taken:
            self.done += 1
            self.positions = [*self.positions, draw.position][-1 - self.learner.method.steps_kept :]
            self._record(step.logs)
        else:
            self.positions[-1] = draw.position
            self.incidents.skipped_steps += 1
        return step, taken

    def _complain(self, step: Step, streak: int) -> None:
        causes = ", ".join(name for name, value in step.logs.items() if not math.isfinite(value))
        if streak >= _MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"{streak} steps in a row were not finite, at step {self.done + 1} of {self.span.name}: {causes}. "
                "No weights took them in. Try --precision float32, or a new run with a lower --schedule.learning_rate."
            )
        logger.warning("Skipping a batch at step %d. Not finite: %s.", self.done + 1, causes)

    def _assess(self, stop_requested: Callable[[], bool]) -> None:
        """The selector decides first, and never sees the scores on labelled images."""
        done, tenth = self.done, math.ceil(self.span.steps / 10)
        interval = max(2, math.ceil(self.span.steps / CHECKS))  # single steps are too few to give up on
        if self.selector is not None and (self.finished or done % interval == 0):
            self._record(self.selector.check(self.learner.method.exported, done, self.span.steps))
        every = tenth if self.config.evaluate_every is None else self.config.evaluate_every
        if self.validate is not None and (self.finished or (every and done % every == 0)):
            self._record(self.validate(stop_requested))

    def run(self) -> None:
        """Train to the end of the stage, where there is always a checkpoint."""
        config, streak, saved_at = self.config, 0, time.monotonic()
        with (
            stop_requests() as stop_requested,
            closing(self.loader.draws(self.positions[-1])) as draws,
            progress_bar(self.span.name, self.done, self.span.steps) as show,
        ):
            while not self.finished:
                draw = next(draws)
                step, taken = self._step(draw)
                streak = 0 if taken else streak + 1
                if taken:
                    show(self.done, step.logs["loss/total"])
                    self._assess(stop_requested)
                else:
                    self._complain(step, streak)
                # Clocks, signals and bad files differ between processes, and what they do about them must not.
                late = time.monotonic() - saved_at > 60 * config.checkpoint_minutes
                flags: Any = torch.tensor([stop_requested(), late, bool(draw.unreadable)], dtype=torch.int32)
                stopping, late, unreadable = distributed.largest(flags).tolist()
                if unreadable:
                    self._note_unreadable(draw)
                due = taken and step.ends_period(config.checkpoint_every)
                if stopping or late or due or self.finished:
                    self.save()
                    saved_at = time.monotonic()
                if stopping:
                    raise Interrupted(
                        f"Stopped and saved at step {self.done} of {self.span.name}. The same command resumes."
                    )
