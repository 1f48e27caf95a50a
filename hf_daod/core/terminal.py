"""What a user sees of a command: its log, and one message when it fails."""

import io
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
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """A user's name for something, with control characters spelled out, as in `\\t`."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class _PlainText(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show_log() -> None:
    """Print the main process's log, unless the program has set up logging itself."""
    logger = logging.getLogger("hf_daod")
    if not logger.hasHandlers():
        handler = logging.StreamHandler() if is_main_process() else logging.NullHandler()
        handler.setFormatter(_PlainText())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)


@contextmanager
def as_command() -> Iterator[None]:
    show_log()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks some of a name's letters
    try:
        yield
    except UserError as error:
        if not is_main_process():
            # Most mistakes reach every process. If this one does, the launcher ends the wait and it is told once.
            time.sleep(_SECONDS_FOR_MAIN_TO_FAIL)
        sys.exit(_printable_lines(f"error: {error}"))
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
