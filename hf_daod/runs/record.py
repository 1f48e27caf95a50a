"""run.json: which run an output folder holds, what was resolved when it began, and what its stages have given."""

import itertools
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock, Timeout

from hf_daod import distributed
from hf_daod.core.errors import UserError
from hf_daod.core.files import write_text
from hf_daod.core.run_folder import START, RunFolder
from hf_daod.reporting.facts import by_flag
from hf_daod.runs.inputs.fingerprints import Fingerprint
from hf_daod.runs.migrations import migrated_record
from hf_daod.runs.options import LOCATIONS, RunOptions
from hf_daod.runs.own_files import OwnFiles
from hf_daod.runs.plan import FollowsScale, Scale
from hf_daod.training.checkpoints import FORMAT_VERSION, Checkpoints, require_known_format

logger = logging.getLogger(__name__)

Options = TypeVar("Options", bound=RunOptions)

# These may differ between two sittings of one run.
FREE_OPTIONS = {
    *("output", "steps", "epochs", "accumulation", "activation_checkpointing", "precision", "attention", "compile"),
    *("workers", "log_with", "report", "push_to_hub", "public", "evaluate_every", "evaluate_student"),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "passes", "cuda_graphs"),
}


def _one_spelling(location: Any) -> Any:
    if isinstance(location, list):
        return list(map(_one_spelling, location))
    is_local = location is not None and os.path.exists(os.path.expanduser(location))
    return os.path.abspath(os.path.expanduser(location)) if is_local else location


def settings_of(recipe: RunOptions) -> dict[str, Any]:
    """As plain JSON, with each local path in one spelling."""
    settings = json.loads(json.dumps(asdict(recipe)))
    return settings | {name: _one_spelling(settings[name]) for name in LOCATIONS}


@dataclass
class RunRecord:
    recipe: str
    requested: dict[str, Any]
    resolved: dict[str, dict[str, Any]]  # the groups of options that had open values
    steps: dict[str, int]  # by stage
    horizon: dict[str, int]  # the same, as at the beginning
    processes: int  # at the beginning
    classes: list[str]
    results: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the start and each finished stage
    kept_defaults: dict[str, Any] = field(default_factory=dict)  # by flag, from a version with other defaults
    mirror: bool = True  # as decided at the beginning
    whole_target: bool = False  # is seen beside its tiles; the same
    gains_from_bf16: bool = False  # on a CPU; the same
    inputs: dict[str, Fingerprint] = field(default_factory=dict)  # by flag, as last trained on
    changed_inputs: list[str] = field(default_factory=list)  # the flags of those that changed after training began
    format_version: int = FORMAT_VERSION  # of the folder

    @classmethod
    def begin(cls, recipe: RunOptions, steps: dict[str, int], scale: Scale, classes: tuple[str, ...]) -> "RunRecord":
        groups = {name: group for name, group in vars(recipe).items() if isinstance(group, FollowsScale)}
        resolved = {name: asdict(group.resolved(scale)) for name, group in groups.items()}
        processes = distributed.world_size()
        return cls(recipe.name, settings_of(recipe), resolved, steps, dict(steps), processes, list(classes))

    @classmethod
    def read(cls, folder: RunFolder) -> "RunRecord | None":
        if not folder.record.exists():
            # A run that is killed as it begins leaves its ledger and its first detector.
            own = [folder.stages] if folder.ledger.exists() else []
            if taken := [path for path in folder.results() if os.path.lexists(path) and path not in own]:
                raise UserError(
                    f"{taken[0]} exists, and is not part of a run that can resume. Choose another --output."
                )
            return None
        try:
            values = json.loads(folder.record.read_bytes())
            require_known_format(values["format_version"], folder.record)
            values = migrated_record(values)
            values["inputs"] = {role: Fingerprint(**own) for role, own in values["inputs"].items()}
            return cls(**values)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder.record} is not a run's record ({error!r}). Choose another --output.") from error

    def write(self, folder: RunFolder) -> None:
        write_text(folder.record, json.dumps(asdict(self), indent=1))

    def write_config(self, folder: RunFolder, recipe: RunOptions) -> None:
        text = yaml.safe_dump(settings_of(self.resolve(recipe)), sort_keys=False, allow_unicode=True)
        with OwnFiles(folder).writing() as draft:
            draft.config.write_text(text, encoding="utf-8")

    def has_trained(self, folder: RunFolder) -> bool:
        """A run that failed before it saved any training holds nothing, and must not stand in its correction's way."""
        return bool(self.results.keys() - {START}) or any(folder.checkpoints.glob("step-*"))

    def steps_before(self, stage: str) -> int:
        return sum(self.steps[name] for name in itertools.takewhile(stage.__ne__, self.steps))

    @property
    def identity(self) -> Any:
        """All that a survey depends on, as plain JSON."""
        requested = {name: value for name, value in self.requested.items() if name not in FREE_OPTIONS}
        inputs = {role: own.parts for role, own in self.inputs.items() if not role.startswith("val")}
        return json.loads(json.dumps([self.recipe, requested, self.steps, self.mirror, inputs]))

    @property
    def trained_to_the_end(self) -> bool:
        return list(self.steps)[-1] in self.results

    def with_kept_defaults(self, recipe: Options) -> Options:
        """So that the command that began the run still describes it."""
        now, defaults = (by_flag(asdict(each)) for each in (recipe, type(recipe)()))
        kept = {
            flag: own
            for flag, own in self.kept_defaults.items()
            if recipe.name == self.recipe and now[flag] == defaults[flag] != own
        }
        for flag, value in kept.items():
            group, _, name = flag.rpartition(".")
            change = {group: replace(getattr(recipe, group), **{name: value})} if group else {name: value}
            recipe = replace(recipe, **change)
        if kept:
            logger.info("This run keeps the defaults of the version that began it. A new --output gets today's.")
        return recipe

    def resolve(self, recipe: Options) -> Options:
        groups = {name: replace(getattr(recipe, name), **values) for name, values in self.resolved.items()}
        return replace(recipe, mirror=self.mirror, **groups)

    def continue_as(self, recipe: RunOptions, steps: dict[str, int], folder: RunFolder) -> None:
        """Refuse a command that describes another run. One that asks for more steps lengthens the last stage."""
        then, now = by_flag(self.requested), by_flag(settings_of(recipe))
        resolved = by_flag(self.resolved) | {"mirror": self.mirror}
        idle = [name for name, own in recipe.schedules().items() if all(own is not s.schedule for s in recipe.plan())]
        differences = [
            f"--{flag} was {json.dumps(then[flag])} and is now {json.dumps(value)}"
            for flag, value in now.items()
            if flag in then and flag.partition(".")[0] not in {*FREE_OPTIONS, *idle}
            if value not in (then[flag], resolved.get(flag, then[flag]))
        ]
        if recipe.name != self.recipe:
            differences = [f"its recipe was {self.recipe} and is now {recipe.name}"]
        planned, wanted = sum(self.steps.values()), sum(steps.values())
        # An epoch's length may have been counted otherwise, and the same command must go on.
        if wanted < planned and (recipe.steps, recipe.epochs) != (then["steps"], then["epochs"]):
            differences.append(f"it has {planned} steps, and --steps or --epochs now asks for only {wanted}")
        if recipe.separate_shards and self.processes != distributed.world_size():
            differences.append(f"it read --separate_shards on {self.processes} processes, and needs as many")
        if differences:
            raise UserError(
                f"{folder.path} holds another run: {'; '.join(differences)}. Choose another --output, "
                f"or continue that run with its own options: --config {folder.config}"
            )
        if wanted > planned:
            last = list(self.steps)[-1]
            latest = Checkpoints(folder.checkpoints, recipe.keep_checkpoints).latest()
            if last in self.results and not (latest and latest.state["stage"] == last):
                raise UserError(
                    f"{folder.checkpoints} has no checkpoint of {last}, so this finished run can't take more steps. "
                    f"Choose another --output, and add --model {folder.model} to go on from its export."
                )
            self.steps[last] += wanted - planned
            self.results.pop(last, None)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system frees the lock however the process ends."""
    lock = FileLock(path / ".lock", timeout=0)

    def acquire() -> None:
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"{path} is in use by a run that is still going. Stop it, or choose another --output."
            ) from None
        except OSError as error:
            raise UserError(f"--output {path} can't be written: {error}. Choose another.") from error

    distributed.on_main(acquire)
    try:
        yield
    finally:
        lock.release()
