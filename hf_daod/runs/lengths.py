"""How many steps each stage takes, and how long."""

import itertools
import logging
import time
from collections.abc import Mapping

import torch

from hf_daod import distributed
from hf_daod.core.errors import UserError, require
from hf_daod.core.records import Dataset
from hf_daod.data.tiles import Tiled
from hf_daod.data.video.facts import expected_images
from hf_daod.inference.passes import Passes
from hf_daod.inference.tta import Augmentation
from hf_daod.method import Method
from hf_daod.models.detector import Detector
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.runs.options import RunOptions
from hf_daod.runs.plan import Stage

logger = logging.getLogger(__name__)

_IMAGES_TIMED = 4
_PASSES_TO_LABEL = 14  # an image, with its share of the survey: larger views and a second opinion cost several each


def _epoch_images(dataset: Dataset) -> int | None:
    return dataset.expected_tiles() if isinstance(dataset, Tiled) else expected_images(dataset)


def epoch_steps(stage: Stage, datasets: Mapping[str, Dataset], batch_size: int) -> int | None:
    """An epoch is as long as the smaller of source and target, of those whose length is known."""
    sizes = list(filter(None, (_epoch_images(datasets[own]) for own in set(stage.streams) - {"target_labels"})))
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
            raise UserError(f"--{stage.streams[-1]} is a stream of unknown length, and has no epochs. Give --steps.")
        steps[stage.name] = max(1, round(epoch * stage.epochs * (recipe.epochs or whole) / whole))
    return steps


def _seconds_for_an_image(detector: Detector, preprocessing: Preprocessing, images: int, bf16: bool) -> float:
    """Of a forward pass. The first one prepares the weights."""
    size = (preprocessing.tile, preprocessing.tile) if preprocessing.tile else (3000, 4000)
    size = size if preprocessing.resizes else (preprocessing.short_side, preprocessing.short_side)
    pixels = [torch.zeros(3, *preprocessing.resized(size), dtype=torch.uint8)] * images
    for batch in (pixels[:1], pixels):
        started = time.perf_counter()
        Passes(bf16).detect(detector.eval(), batch, preprocessing, Augmentation())
    return (time.perf_counter() - started) / images


def tell_length(
    stage: str, method: Method, preprocessing: Preprocessing, images: int, labelled: int, batch_size: int, bf16: bool
) -> None:
    """Long before a step can tell. Training reads `images` of each stream, and `labelled` are labelled first."""
    processes = distributed.world_size()
    each = _seconds_for_an_image(method.student, preprocessing, min(_IMAGES_TIMED, batch_size // processes), bf16)
    passes = images * len(method.views) * method.passes_per_image + labelled * _PASSES_TO_LABEL
    if (minutes := round(each * passes / processes / 60)) > 0:
        length = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.0f} hours"
        logger.info("Expect %s to take very roughly %s. Its steps will give a better estimate.", stage, length)
