"""The training loop. It knows no method by name."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from hf_daod import distributed
from hf_daod.batches.loader import Draw, Loader, Position
from hf_daod.core.errors import UserError, require
from hf_daod.core.interrupts import Interrupted, stop_requests
from hf_daod.core.progress import progress
from hf_daod.method import Step
from hf_daod.training.checkpoints import Checkpoint, Checkpoints
from hf_daod.training.learner import Learner
from hf_daod.training.metrics_log import MetricsLog
from hf_daod.training.optimization import Schedule

logger = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 10
_SECONDS_BETWEEN_SAVES, _MOST_TIME_SAVING = 55, 0.05  # with a step and the save itself, a minute; and a share


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    seed: int = 0
    """Decides the order of images, their augmentation, masks and new weights."""
    checkpoint_every: int | None = None
    """Steps between checkpoints, besides those by time."""
    checkpoint_minutes: float | None = None
    """Minutes between checkpoints. By default one, or more if saving would take over a twentieth of the time."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay."""

    def __post_init__(self) -> None:
        require(self.seed >= 0, "seed", "0 or more")
        require(self.checkpoint_every is None or self.checkpoint_every > 0, "checkpoint_every", "positive")
        require(self.checkpoint_minutes is None or self.checkpoint_minutes > 0, "checkpoint_minutes", "positive")
        require(self.keep_checkpoints > 0, "keep_checkpoints", "positive")

    def seconds_between_saves(self, last_save_took: float) -> float:
        if self.checkpoint_minutes is not None:
            return 60 * self.checkpoint_minutes
        return max(_SECONDS_BETWEEN_SAVES, last_save_took / _MOST_TIME_SAVING)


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


class Check:
    """A look at the method before the first step and after each. It decides for itself when it has work."""

    stopped = False  # ends the stage early

    def look(self, done: int, is_last: bool, cancelled: Callable[[], bool]) -> dict[str, float]:
        """Values for the log. It may give up, with none, once `cancelled` gives true."""
        raise NotImplementedError

    def saved(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """What to add to a checkpoint's state, and to its tensors."""
        return {}, {}

    def resume(self, checkpoint: Checkpoint) -> None: ...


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
    checks: Sequence[Check] = ()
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
                "incidents": asdict(self.incidents),
                "journal_length": self.metrics.length,
            }
            tensors = self.learner.tensors()
            for own_state, own_tensors in (check.saved() for check in self.checks):
                state, tensors = state | own_state, tensors | own_tensors
            self.checkpoints.save(self.span.first + self.done, state, tensors)

        distributed.on_main(write)

    def _record(self, values: dict[str, float]) -> None:
        self.metrics.record(self.span.name, self.span.first + self.done, values)

    @property
    def finished(self) -> bool:
        return self.done == self.span.steps or any(check.stopped for check in self.checks)

    def _resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self.done, self.incidents = state["done"], Incidents(**state["incidents"])
        self.positions = state["positions"][distributed.rank() if self.loader.separate_shards else 0]
        self.learner.load(checkpoint.tensors("method/"), checkpoint.tensors("optimizer/"))
        for check in self.checks:
            check.resume(checkpoint)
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

    def _look(self, cancelled: Callable[[], bool]) -> None:
        for check in self.checks:
            self._record(check.look(self.done, self.finished, cancelled))

    def run(self, checkpoint: Checkpoint | None = None) -> None:
        """Train from a checkpoint or from the start, to the end of the stage, where there is always a checkpoint."""
        if checkpoint is None:
            self._look(lambda: False)
        else:
            self._resume(checkpoint)
        config, streak, saved_at, saving = self.config, 0, time.monotonic(), 0.0
        with (
            stop_requests() as stop_requested,
            closing(self.loader.draws(self.positions[-1])) as draws,
            progress(self.span.name, self.span.steps, self.done, is_lasting=True) as show,
        ):
            while not self.finished:
                draw = next(draws)
                step, taken = self._step(draw)
                streak = 0 if taken else streak + 1
                if taken:
                    show(self.done, f"loss {step.logs['loss/total']:.3f}")
                    self._look(stop_requested)
                else:
                    self._complain(step, streak)
                # Clocks, signals and bad files differ between processes, and what they do about them must not.
                late = time.monotonic() - saved_at > config.seconds_between_saves(saving)
                flags: Any = torch.tensor([stop_requested(), late, bool(draw.unreadable)], dtype=torch.int32)
                stopping, late, unreadable = distributed.largest(flags).tolist()
                if unreadable:
                    self._note_unreadable(draw)
                due = taken and step.ends_period(config.checkpoint_every)
                if stopping or late or due or self.finished:
                    started = time.monotonic()
                    self.save()
                    saved_at = time.monotonic()
                    saving = saved_at - started
                if stopping:
                    raise Interrupted(
                        f"Stopped and saved at step {self.done} of {self.span.name}. The same command resumes."
                    )
