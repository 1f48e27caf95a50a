"""The lines of a `metadata.jsonl`, on disk or streamed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hf_daod.core.errors import UserError
from hf_daod.data.files.label_files import parse_json
from hf_daod.data.options import DataOptions
from hf_daod.data.streams.objects import Objects, read_objects

FOLDER_INDEX = "metadata.jsonl"
_GUIDES_COLUMN = "categories"  # what the guides of transformers and datasets call the classes


def read_entries(content: bytes, file: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each line's place, the image that it names, and its fields."""
    for number, line in enumerate(content.splitlines(), 1):
        if line.strip():
            where = f"{file}, line {number}"
            fields = parse_json(line, dict[str, Any], where)
            if not isinstance(name := fields.get("file_name"), str):
                raise UserError(f"{where} has no file_name. Give the image's path from that file's folder.")
            yield where, name.replace("\\", "/"), fields


def entry_objects(fields: Mapping[str, Any], options: DataOptions, where: str) -> Objects:
    """The objects of one line."""
    value = fields.get(options.objects_column)
    first = value[0] if isinstance(value, list) and value else value
    is_default = options.category_column == DataOptions.category_column
    if is_default and isinstance(first, Mapping) and options.category_column not in first and _GUIDES_COLUMN in first:
        options = replace(options, category_column=_GUIDES_COLUMN)
    return read_objects(value, options, None, where)
