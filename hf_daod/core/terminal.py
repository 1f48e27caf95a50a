"""What a user sees of a command: its log, and one message when it fails."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hf_daod.core.errors import UserError

_SECONDS_FOR_MAIN_TO_FAIL = 15  # it must have exited, and on a busy machine that alone takes seconds
# How gloo and NCCL report that a peer has gone. Gloo's error has no class of its own.
_LOST_PEER = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe)|NCCL.*remote process exited", re.DOTALL)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show_log() -> None:
    """Print the main process's log, unless the program has set up logging itself."""
    logger = logging.getLogger("hf_daod")
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler() if is_main_process() else logging.NullHandler())
        logger.setLevel(logging.INFO)


@contextmanager
def as_command() -> Iterator[None]:
    show_log()
    try:
        yield
    except UserError as error:
        if not is_main_process():
            # Most mistakes reach every process. If this one does, the launcher ends the wait and it is told once.
            time.sleep(_SECONDS_FOR_MAIN_TO_FAIL)
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if not _LOST_PEER.search(str(error)):
            raise
        # A traceback from every survivor would bury the message of the process that failed.
        message = "Another process of this run has ended. The same command resumes from the last checkpoint."
        sys.exit(message if is_main_process() else 1)
    except KeyboardInterrupt as interruption:
        if is_main_process():
            print(str(interruption) or "Interrupted.", file=sys.stderr)
        sys.exit(130)
