"""The contact sheet: some of a dataset's images with their boxes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from hf_daod.core.drawing import draw, grid
from hf_daod.core.errors import UserError
from hf_daod.core.records import Dataset, Frame, Record
from hf_daod.data.images.decoding import UnreadableImage, decode, image_size

SHEET_IMAGES = 12
_COLUMNS, _CELL_SIDE = 4, 480
_MARK = "hf_daod contact sheet"  # in its EXIF, by which a later one may replace it


def check_sheet(path: Path, data_folders: Iterable[str | Path]) -> None:
    """Raise if the sheet would replace anything but an earlier sheet, or become one of the data's images."""
    if path.exists() and path.stat().st_size and not _is_sheet(path):
        raise UserError(f"--sheet {path} exists and is no contact sheet, so it is kept. Choose another name.")
    for folder in data_folders:
        if path.resolve().is_relative_to(Path(folder).expanduser().resolve()):
            raise UserError(f"--sheet {path} would pass for one of the data's images. Choose a place outside {folder}.")


def _is_sheet(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Software) == _MARK
    return False


def save_sheet(sample: Sequence[Record], dataset: Dataset, path: Path) -> None:
    if not sample:
        raise UserError(f"{dataset.name} has no readable image for the contact sheet. Name their folder with --images.")
    sample = sorted(sample, key=lambda record: record.name)
    sheet = grid([_cell(record, dataset) for record in sample], _COLUMNS, [record.name for record in sample])
    notes = Image.Exif()
    notes[ExifTags.Base.Software] = _MARK
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path, exif=notes)
    except (OSError, ValueError) as error:
        raise UserError(f"Can't write the contact sheet {path}: {error}. Give a writable .png or .jpg path.") from error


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
