"""The one error that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in what the user gave. The message names the file or flag, and the remedy."""


def require(holds: bool, flag: str, rule: str) -> None:
    if not holds:
        raise UserError(f"--{flag} must be {rule}.")


def suggestion(wrong: str, right: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is near."""
    return "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(wrong, list(right), 1, 0.5))
