"""Flags from signatures and dataclasses, so that each option is described once."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jsonargparse import ArgumentParser, set_parsing_settings
from jsonargparse.typing import register_type

from hf_daod.core.errors import UserError, suggestion


def new_parser(name: str, description: str | None) -> ArgumentParser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    # The parser reads each value as YAML first, and would make a path of the mapping in `Site A: night`.
    # Refused that, it takes the text as it was typed.
    register_type(os.PathLike, deserializer=os.fspath)
    return ArgumentParser(prog=f"hf-daod {name}", description=description, exit_on_error=False, allow_abbrev=False)


def put_first(parser: ArgumentParser, title: str, names: Sequence[str]) -> None:
    """Open the help with these options, in place of a usage line that lists them all."""
    parser.usage, first = f"{parser.prog} [flags]", parser.add_argument_group(title)
    others = parser._optionals._group_actions
    first._group_actions += [action for name in names for action in others if action.dest == name]
    others[:] = [action for action in others if action not in first._group_actions]
    parser._action_groups = [first, *parser._action_groups[:-1]]


@contextmanager
def explaining_flags(parser: ArgumentParser) -> Iterator[None]:
    """Turn the parser's complaint into a UserError, with the nearest flag to an unknown one."""
    try:
        yield
    except argparse.ArgumentError as error:
        known = [flag for action in parser._actions for flag in action.option_strings if not flag.endswith("+")]
        unknown = re.search(
            r"[Uu]nrecognized arguments: (--[\w.-]+)|(?:[Oo]ption|[Kk]ey) '([\w.-]+)' is not", str(error)
        )
        if unknown is None:
            raise UserError(f"{error}\nSee {parser.prog} --help.") from error
        flag = unknown[1] or f"--{unknown[2]}"
        within = [each for each in known if each.endswith("." + flag[2:])]  # such as --alpha for --teacher.alpha
        hint = f" Did you mean {' or '.join(within)}?" if within else suggestion(flag, known)
        raise UserError(f"{parser.prog} has no option {flag}.{hint}") from error


def with_switch_values(parser: ArgumentParser, argv: Sequence[str]) -> list[str]:
    """Let a bare `--public` mean `--public true`."""
    switches = {
        flag
        for action in parser._actions
        if getattr(action, "_typehint", None) is bool
        for flag in action.option_strings
    }
    following = [*argv[1:], "--"]
    return [
        f"{word}=true" if word in switches and after.startswith("--") else word
        for word, after in zip(argv, following, strict=False)
    ]
