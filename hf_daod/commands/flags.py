"""A command's flags, from its function's signature."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from hf_daod.core.errors import UserError, suggestion
from hf_daod.core.flags import explaining_flags, new_parser, with_switch_values
from hf_daod.data.options import DataOptions

# In Python, also an object in memory. The parser must see a path, or it would read a folder's name as YAML.
if TYPE_CHECKING:
    PathOrObject = Any
else:
    PathOrObject = str | os.PathLike


def data_options(given: dict[str, Any]) -> DataOptions:
    """From a command's remaining keywords."""
    known = [field.name for field in fields(DataOptions)]
    for name in given:
        if name not in known:
            raise UserError(f"There is no option {name}.{suggestion(name, known)}")
    return DataOptions(**given)


def call_with_flags(
    function: Callable[..., Any], argv: Sequence[str], positional: Sequence[str] = (), json: bool = False
) -> tuple[Any, bool]:
    """Call a command's function, and tell whether `--json` was given. `**options` stands for DataOptions' fields."""
    parser = new_parser(function.__name__, (inspect.getdoc(function) or "").partition("\n")[0])
    parameters = inspect.signature(function).parameters
    if positional:
        parser.add_function_arguments(
            function, as_positional=True, skip={name for name in parameters if name not in positional}, as_group=False
        )
    parser.add_function_arguments(function, skip={*positional, "options"}, as_group=False)
    if "options" in parameters:
        parser.add_class_arguments(DataOptions)
    if json:
        parser.add_argument("--json", action="store_true", help="Print only JSON on standard output.")
    with explaining_flags(parser):
        values = parser.parse_args(with_switch_values(parser, argv)).as_dict()
    wants_json = values.pop("json", False)
    return function(**values), wants_json
