"""Read label files within their size limits, with errors that name the file and line."""

import codecs
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers.expat import ErrorString

import msgspec

from hf_daod.core.errors import UserError

MAX_JSON_BYTES = 4 * 2**30
MAX_TEXT_BYTES = 64 * 2**20  # XML, YAML and text
HEAD_BYTES = 2**16


def read_head(path: str | Path) -> bytes:
    """The start of a file, to recognise it by. Empty if it can't be read."""
    try:
        with open(path, "rb") as file:
            return file.read(HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    except OSError:
        return b""


def read_bytes(path: str | Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """A file's content, unless it is longer than `limit`."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise UserError(f"{path} is past the limit of {limit // 2**20:,} MiB for its kind. Divide it.")
            return file.read()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error


def read_text(path: str | Path) -> str:
    """A UTF-8 file's text."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this isn't UTF-8 text. Save the file as UTF-8.") from error


def read_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """The lines that aren't blank, stripped, each with its number."""
    return ((number, text) for number, line in enumerate(read_text(path).splitlines(), 1) if (text := line.strip()))


@contextmanager
def within_memory(path: str | Path) -> Iterator[None]:
    """Name the file if reading it exhausts the memory."""
    try:
        yield
    except MemoryError:
        raise UserError(f"There is too little memory to read {path}. Divide it, or allow more memory.") from None


def read_json(path: str | Path, shape: Any, description: str) -> Any:
    """A JSON file as `shape`, a type that msgspec knows. Fields outside the shape take no memory."""
    try:
        with within_memory(path):
            content = read_bytes(path, MAX_JSON_BYTES)
            start = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
            return msgspec.json.decode(memoryview(content)[start:], type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(
            f"{path} doesn't fit {description}: {error}. Correct it, or check the file's format."
        ) from error
    except msgspec.DecodeError as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        line = content.count(b"\n", 0, start + int(place[1]) if place else len(content.rstrip())) + 1
        raise UserError(f"{path}, line {line}: {error}. Repair the file, as UTF-8 JSON.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise UserError(f"{path} is past the limit of nesting, about 1,000 levels. Is it a label file?") from error


def parse_json(text: bytes | msgspec.Raw, shape: Any, where: str) -> Any:
    """A line or another piece of a file as `shape`. `where` names its place."""
    try:
        return msgspec.json.decode(bytes(text).removeprefix(codecs.BOM_UTF8), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{where} is malformed: {error}. Mend it, as UTF-8 JSON.") from error


def read_xml(path: str) -> ElementTree.Element:
    """An XML file's root."""
    try:
        return ElementTree.fromstring(read_bytes(path))
    except ElementTree.ParseError as error:
        raise UserError(f"{path}, line {error.position[0]}: {ErrorString(error.code)}. Repair the XML.") from error
    except (ValueError, LookupError) as error:  # the declared encoding
        raise UserError(f"{path}, line 1: {error}. Save the file as UTF-8.") from error


def parse_numbers(words: Sequence[str], where: str) -> list[float]:
    """Finite numbers. `where` names the file and line."""
    with suppress(ValueError):
        numbers = list(map(float, words))
        if all(map(math.isfinite, numbers)):
            return numbers
    raise UserError(f"{where}: expected numbers such as 0.25, but found '{' '.join(words)[:80]}'. Correct them.")
