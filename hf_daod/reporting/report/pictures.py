"""The same images with each detector's boxes."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hf_daod.core.drawing import draw, grid
from hf_daod.core.records import Detections
from hf_daod.reporting.report.samples import Sample

SHOWN = 6  # images in the report
_SHEET_COLUMNS = 3
_SIDE = 420  # pixels along the longer side


@dataclass(frozen=True)
class Comparison:
    name: str
    pictures: dict[str, Image.Image]  # by caption


def compare(
    samples: Sequence[Sample], findings: Mapping[str, Sequence[Detections]], classes: Sequence[str]
) -> list[Comparison]:
    """`findings` are by the detector's title."""
    comparisons = []
    for index, sample in enumerate(samples[:SHOWN]):
        image = Image.fromarray(sample.pixels.permute(1, 2, 0).numpy())
        width, height = (max(1, round(side * _SIDE / max(image.size))) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
        pictures = {}
        for title, own in findings.items():
            found = own[index]
            caption = f"{title}: {len(found)} found"
            pictures[caption] = draw(image, found.boxes * np.tile(image.size, 2), found.labels, classes, found.scores)
        comparisons.append(Comparison(sample.record.name, pictures))
    return comparisons


def sheet(comparisons: Sequence[Comparison]) -> Image.Image:
    """A row for each detector, and a column for each of the first images."""
    columns = [comparison.pictures.items() for comparison in comparisons[:_SHEET_COLUMNS]]
    captions, images = zip(*(cell for row in zip(*columns, strict=True) for cell in row), strict=True)
    return grid(images, len(columns), captions)


def as_jpeg(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=88, subsampling=0)  # halved colour would smear the boxes' thin lines
    return content.getvalue()
