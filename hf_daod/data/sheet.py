"""The contact sheet: some of a dataset's images with their boxes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from hf_daod.core.drawing import draw, grid
from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic
from hf_daod.core.ownership import Ledger, place_around
from hf_daod.core.records import Dataset, Frame, Record
from hf_daod.data.images.decoding import UnreadableImage, decode, image_size

SHEET_IMAGES = 12
_COLUMNS, _CELL_SIDE = 4, 480
_LEDGER = ".hf-daod-sheets"  # beside the sheet


def check_sheet(path: Path, data_folders: Iterable[str | Path]) -> None:
    """Raise if the sheet would replace anything but an earlier sheet, or become one of the data's images."""
    if Ledger(path.parent / _LEDGER).is_users(path) and not (path.is_file() and path.stat().st_size == 0):
        raise UserError(f"--sheet {path} exists and is no contact sheet, or was edited. Choose another name.")
    if folder := place_around(path, data_folders):
        raise UserError(f"--sheet {path} would pass for one of the data's images. Choose a place outside {folder}.")


def save_sheet(sample: Sequence[Record], dataset: Dataset, path: Path) -> None:
    if not sample:
        raise UserError(f"{dataset.name} has no readable image for the contact sheet. Name their folder with --images.")
    sample = sorted(sample, key=lambda record: record.name)
    sheet = grid([_cell(record, dataset) for record in sample], _COLUMNS, [record.name for record in sample])
    if (kind := Image.registered_extensions().get(path.suffix.lower())) not in Image.SAVE:
        raise UserError(f"Can't write the contact sheet {path}. Give a .png or .jpg path.")
    with atomic(path) as draft:
        sheet.save(draft, kind)
        Ledger(path.parent / _LEDGER).enter([draft])


def _cell(record: Record, dataset: Dataset) -> Image.Image:
    """Resized before it is drawn on, so that names stay legible."""
    try:
        image = decode(record)
    except UnreadableImage:
        if not isinstance(record.image, Frame):
            raise
        image = Image.new("RGB", image_size(record))  # of a long video, whose damage wasn't looked for
    scale = _CELL_SIDE / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    objects = record.annotations
    return image if objects is None else draw(image, objects.boxes * scale, objects.labels, dataset.classes)
