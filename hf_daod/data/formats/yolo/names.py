"""The names of YOLO's class numbers: from a YAML file, or from a list with a name on each line."""

import logging
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from hf_daod.core.class_names import class_key
from hf_daod.core.errors import UserError
from hf_daod.data.files.label_files import read_lines, read_text
from hf_daod.data.files.tree import folder_of

logger = logging.getLogger(__name__)

YAML_SUFFIXES = (".yaml", ".yml")


class Schema(NamedTuple):
    names: dict[int, str]
    keypoints: bool  # the values after a row's box are keypoints, and the row is no polygon


def read_yaml(file: str) -> dict[str, Any]:
    try:
        settings = yaml.load(read_text(file), yaml.BaseLoader)  # keeps all as text: a class `no` isn't False
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{file}{line}: {getattr(error, 'problem', error)}. Repair the YAML.") from error
    except RecursionError as error:
        raise UserError(f"{file} is past the limit of nesting, about 300 levels. Is it a dataset's YAML?") from error
    if not isinstance(settings, dict):
        raise UserError(f"{file} should map `train`, `val` and `names` to their values.")
    return settings


def read_schema(file: str) -> Schema:
    is_yaml = file.lower().endswith(YAML_SUFFIXES)
    settings = read_yaml(file) if is_yaml else {"names": [name for _, name in read_lines(file)]}
    names = settings.get("names")
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if (
        not names
        or not isinstance(names, dict)
        or not all(number.isdecimal() and isinstance(name, str) and name.strip() for number, name in names.items())
    ):
        raise UserError(f"{file}: `names` should list the classes' names, or map each class's number to its name.")
    return Schema(dict(sorted((int(number), name.strip()) for number, name in names.items())), "kpt_shape" in settings)


def shallowest(files: Sequence[str]) -> str:
    """The one nearest the root. Equally near ones must say the same, except that darknet's own `obj.names` wins."""
    depth = min(file.count("/") for file in files)
    first, *others = sorted((file for file in files if file.count("/") == depth), key=lambda f: not _is_darknets(f))
    differing = [other for other in others if read_text(other).split() != read_text(first).split()]
    if differing and (not _is_darknets(first) or any(map(_is_darknets, differing))):
        raise UserError(
            f"Several files name the classes: {', '.join([first, *others])}. Give one in place of the folder."
        )
    for other in differing:
        _refuse_other_order(first, other)
        logger.warning("Taking the classes' names from %s. To take those of %s, give that file.", first, other)
    return first


def names_of_folder(folder: str, name_files: Sequence[str]) -> str:
    """The file that names the classes of the label files in a folder: the nearest above, as labelImg keeps one each."""
    above = [file for file in name_files if f"{folder}/".startswith(f"{folder_of(file)}/")]
    depth = max((file.count("/") for file in above), default=0)
    file = shallowest([file for file in above if file.count("/") == depth] or name_files)
    if file.lower().endswith(YAML_SUFFIXES) and os.path.isfile(own := f"{folder}/classes.txt") and os.path.getsize(own):
        _refuse_other_order(file, own)
    return file


def _is_darknets(file: str) -> bool:
    return file.endswith("/obj.names")


def _refuse_other_order(file: str, other: str) -> None:
    """Lists with other words for the classes may both be right. Lists that number one name differently can't."""
    ours, theirs = read_schema(file).names, read_schema(other).names
    named = {class_key(name) for name in ours.values()}
    if any(class_key(name) in named - {class_key(ours.get(number, ""))} for number, name in theirs.items()):
        raise UserError(
            f"{file} ({', '.join(ours.values())}) and {other} ({', '.join(theirs.values())}) number the classes "
            "differently. Remove the wrong one, or give the right one in place of the folder."
        )
