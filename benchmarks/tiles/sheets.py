"""Large sheets, pasted together from a dataset's small images."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from hf_daod.core.records import Record
from hf_daod.data.images.decoding import decode

SHEET = (4000, 3000)
_FIRST_CORNER = (37, 53)  # pixels, so that no image begins where a tile does


def write_sheets(
    records: Sequence[Record], classes: Sequence[str], folder: Path, gap: int = 0, size: tuple[int, int] = SHEET
) -> Path:
    """As a COCO dataset. The images have one size and lie `gap` pixels apart, on ground of their median colour."""
    folder.mkdir(parents=True, exist_ok=True)
    pictures = list(map(decode, records))
    ground = tuple(np.median([np.median(own, (0, 1)) for own in pictures[:50]], 0).astype(int).tolist())
    across, down = (
        range(first, length - side + 1, side + gap)
        for first, length, side in zip(_FIRST_CORNER, size, pictures[0].size, strict=True)
    )
    corners, images, objects = [(x, y) for y, x in itertools.product(down, across)], [], []
    for number, start in enumerate(range(0, len(records), len(corners))):
        sheet = Image.new("RGB", size, ground)
        for (x, y), picture, record in zip(corners, pictures[start:], records[start:], strict=False):
            sheet.paste(picture, (x, y))
            own = record.annotations
            for (x1, y1, x2, y2), label, crowd in zip(own.boxes.tolist(), own.labels.tolist(), own.crowd, strict=True):
                box = {"bbox": [x + x1, y + y1, x2 - x1, y2 - y1], "iscrowd": int(crowd)}
                objects.append({"id": len(objects), "image_id": number, "category_id": label, **box})
        sheet.save(folder / f"{number}.png", compress_level=1)
        images.append({"id": number, "file_name": f"{number}.png"})
    categories = [{"id": label, "name": name} for label, name in enumerate(classes)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder
