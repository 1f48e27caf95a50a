"""`datasets` objects as a run's data. The options, which are stored as text, hold a stand-in for each."""

import os
from collections.abc import Mapping
from typing import Any

from hf_daod.core.errors import UserError

_STAND_IN = "<datasets object {}>"


def with_stand_ins(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Python's keywords without the objects, and the objects by their stand-ins."""
    for flag in ("model", "labeller"):
        if not isinstance(given := options.get(flag), str | os.PathLike | None):
            raise UserError(
                f"A run's {flag} can't be a {type(given).__name__} in memory, since the run must find it again when it "
                "resumes. Give the folder or Hub id that it was loaded from, or first save it and its processor with "
                "save_pretrained."
            )
    objects: dict[str, Any] = {}

    def as_text(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(as_text, value))
        if value is None or isinstance(value, str | os.PathLike):
            return value
        known = (name for name, each in objects.items() if each is value)
        objects[name := next(known, _STAND_IN.format(len(objects) + 1))] = value
        return name

    data = {role: as_text(options[role]) for role in ("source", "target", "target_labels", "val") if role in options}
    return {**options, **data}, objects


def given_as(location: str, objects: Mapping[str, Any]) -> Any:
    """The object that a location stands for, or else the location."""
    if location not in objects and location.startswith(_STAND_IN.partition("{")[0]):
        raise UserError("This data was a `datasets` object. Call hf_daod.adapt in Python, and give it again.")
    return objects.get(location, location)
