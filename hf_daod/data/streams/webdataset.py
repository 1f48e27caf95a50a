"""WebDataset: tar archives in which neighbours that share a name up to its first dot make one sample."""

import io
import json
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from hf_daod.core.errors import UserError
from hf_daod.data.images import is_image_name, is_visible
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.objects import Objects, read_objects
from hf_daod.data.streams.rows import BLOCK_BYTES, BLOCK_ROWS, BUFFER_BYTES, Key, Layout, Place, Row, own_id
from hf_daod.data.streams.stores import Store

_SAMPLES_PEEKED = 20  # to learn whether there are labels
_MOST_BYTES_SEARCHED = 256 << 20  # for the names of the classes


@dataclass
class _Sample:
    key: str
    offset: int  # of its first member's header
    images: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # name and content, by "jpg", "left.png"
    fields: dict[str, Any] = field(default_factory=dict)  # of its JSON members


class WebDataset(Layout):
    """A part is an archive. It has no index, so its blocks come in order, and a place is a byte offset."""

    format = "webdataset"

    def __init__(self, store: Store, splits: Mapping[str, Sequence[str]], options: DataOptions, labels: bool) -> None:
        super().__init__(store, splits, options)
        self.parts = len(self.files)
        if labels:
            first = islice(self._samples(self.files[0], 0), _SAMPLES_PEEKED)
            self.labelled = self.has_objects(sorted({name for sample in first for name in sample.fields}))

    def blocks(
        self, part: int, shuffle: Key | None = None, start: Place | None = None
    ) -> Iterator[tuple[Place, list[Row]]]:
        path, (offset,) = self.files[part], start or (0,)
        rows: list[Row] = []
        for sample in self._samples(path, offset):
            if sample.offset - offset >= BLOCK_BYTES or len(rows) == BLOCK_ROWS:
                yield [offset], rows
                offset, rows = sample.offset, []
            if sample.images and self.filter.keeps(sample.fields):
                name, image = self._image_of(sample, path)
                objects = self._objects(sample, path) if self.labelled else None
                rows.append(Row(name, image, own_id(sample.fields), objects))
        yield [offset], rows

    def category_names(self) -> set[str]:
        if sum(self.store.sizes[path] for path in self.files) > _MOST_BYTES_SEARCHED:
            raise UserError(
                f"Finding the classes of {self.store.location} would read all of it. "
                "List them in --class_names (in a recipe, --source_options.class_names or --val_options.class_names)."
            )
        objects = (self._objects(sample, path) for path in self.files for sample in self._samples(path, 0))
        return {name for found in objects for name in found.classes}

    def _samples(self, path: str, offset: int) -> Iterator[_Sample]:
        file = io.BufferedReader(self.store.open(path), BUFFER_BYTES)
        file.seek(offset)
        sample = None
        try:
            archive = tarfile.TarFile(fileobj=file)
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                if not member.isfile() or not is_visible(member.name):
                    continue
                folder, slash, name = member.name.rpartition("/")
                stem, _, kind = name.partition(".")
                if sample is None or sample.key != folder + slash + stem:
                    if sample:
                        yield sample
                    sample = _Sample(folder + slash + stem, member.offset)
                if is_image_name(name):
                    sample.images[kind] = (member.name.removeprefix("./"), _content(archive, member))
                elif kind.endswith("json"):
                    sample.fields |= self._fields(archive, member, path)
            # tarfile takes a missing or damaged header for the end, which should be a block of zeros.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {archive.offset}")
        except tarfile.TarError as error:
            raise UserError(
                f"{self.store.where(path)} is no whole, uncompressed tar archive ({error}). Replace it."
            ) from error
        if sample:
            yield sample

    def _fields(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> dict[str, Any]:
        try:
            fields = json.loads(_content(archive, member))
        except ValueError as error:
            raise UserError(f"{member.name} of {self.store.where(path)} is malformed: {error}. Mend it.") from error
        return fields if isinstance(fields, dict) else {DataOptions.objects_column: fields}

    def _image_of(self, sample: _Sample, path: str) -> tuple[str, bytes]:
        kinds = list(sample.images)
        wanted = self.options.image_column or (kinds[0] if len(kinds) == 1 else None)
        if wanted not in sample.images:
            raise UserError(
                f"The sample {sample.key} of {self.store.where(path)} has the images {', '.join(kinds[:10])}. "
                "Set `image_column` to one of these; unpack an archive that is no WebDataset."
            )
        return sample.images[wanted]

    def _objects(self, sample: _Sample, path: str) -> Objects:
        where = f"{sample.key} of {self.store.where(path)}"
        return read_objects(sample.fields.get(self.options.objects_column), self.options, None, where)


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member)
    return file.read() if file else b""
