"""What a user sees of a command: its log, and one message when it fails."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hf_daod.errors import UserError

_SECONDS_FOR_MAIN_TO_FAIL = 5


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show_log() -> None:
    """Print the main process's log, unless the program has set up logging itself."""
    logger = logging.getLogger("hf_daod")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler() if _is_main_process() else logging.NullHandler())
        logger.setLevel(logging.INFO)


@contextmanager
def as_command() -> Iterator[None]:
    show_log()
    try:
        yield
    except UserError as error:
        if not _is_main_process():
            # Most mistakes reach every process. If this one does, the launcher ends the wait and it is told once.
            time.sleep(_SECONDS_FOR_MAIN_TO_FAIL)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interruption:
        if _is_main_process():
            print(str(interruption) or "Interrupted.", file=sys.stderr)
        sys.exit(130)
