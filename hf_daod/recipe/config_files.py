"""A config file's settings, as people write them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import yaml

from hf_daod.core.errors import UserError


def _repeated_keys(node: yaml.Node | None) -> list[str]:
    if not isinstance(node, yaml.MappingNode):
        return []
    own = [key for key, count in Counter(key.value for key, _ in node.value).items() if count > 1]
    return own + [key for _, value in node.value for key in _repeated_keys(value)]


def read_settings(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    try:
        settings = yaml.safe_load(content) or {}
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"--config {path} must hold options by name, as in `batch_size: 4`.")
    if repeated := _repeated_keys(yaml.compose(content, yaml.SafeLoader)):
        raise UserError(f"--config {path} sets {repeated[0]} twice, and only the last would count. Keep one.")
    return settings


def option_type(options: type, flag: str) -> Any:
    """None for an unknown option, which the parser reports."""
    kind: Any = options
    for name in flag.split("."):
        kind = get_type_hints(kind).get(name) if is_dataclass(kind) else None
    return kind


def without_blanks(settings: Mapping[str, Any], options: type) -> dict[str, Any]:
    """An option that is left empty counts as not given, unless null is one of its values."""
    given = {}
    for name, value in settings.items():
        kind = option_type(options, name)
        if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
            given[name] = without_blanks(value, kind)
        elif value is not None or kind is None or type(None) in get_args(kind):
            given[name] = value
    return given
