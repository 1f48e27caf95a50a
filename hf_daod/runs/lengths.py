"""How many steps each stage takes."""

import itertools
from collections.abc import Mapping

from hf_daod.core.errors import UserError, require
from hf_daod.core.records import Dataset
from hf_daod.runs.options import RunOptions
from hf_daod.runs.plan import Stage


def epoch_steps(stage: Stage, datasets: Mapping[str, Dataset], batch_size: int) -> int | None:
    """An epoch is as long as the smaller dataset, of those whose length is known."""
    sizes = [size for stream in stage.streams if (size := datasets[stream].size) is not None]
    return max(1, min(sizes) // batch_size) if sizes else None


def stage_steps(recipe: RunOptions, datasets: Mapping[str, Dataset]) -> dict[str, int]:
    """--steps or --epochs, shared in the proportions of the stages' own epochs."""
    stages = recipe.plan()
    whole = sum(stage.epochs for stage in stages)
    if recipe.steps is not None:
        require(recipe.steps >= len(stages), "steps", f"at least {len(stages)}, one for each stage")
        spare = recipe.steps - len(stages)
        ends = [round(spare * epochs / whole) for epochs in itertools.accumulate(s.epochs for s in stages)]
        return {stage.name: 1 + end - start for stage, start, end in zip(stages, [0, *ends], ends, strict=False)}
    steps = {}
    for stage in stages:
        if (epoch := epoch_steps(stage, datasets, recipe.batch_size)) is None:
            raise UserError(f"--{stage.streams[0]} is a stream of unknown length, and has no epochs. Give --steps.")
        steps[stage.name] = max(1, round(epoch * stage.epochs * (recipe.epochs or whole) / whole))
    return steps
