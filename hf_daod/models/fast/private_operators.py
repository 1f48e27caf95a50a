"""The one check on torch's private operators. Each of their users has a public fallback."""

import logging
from collections.abc import Callable

logger = logging.getLogger(__name__)


def operators_work(trial: Callable[[], None], loss: str) -> bool:
    """`trial` calls them, since a new torch may keep their names and change their arguments. `loss` is for the log."""
    try:
        trial()
    except (AttributeError, RuntimeError, TypeError) as error:
        logger.warning("This torch lacks %s: %s", loss, error)
        return False
    return True
