"""`hf-daod push`."""

import os
from collections.abc import Sequence
from pathlib import Path

from hf_daod.commands.flags import call_with_flags
from hf_daod.reporting import upload


def push(folder: str | os.PathLike, repo: str, public: bool = False) -> str:
    """Upload a model, its processor and its card to the Hub in one commit, and give the repository's address.

    Args:
        folder: A model folder, or a run's output folder.
        repo: The repository, as ORG/NAME.
        public: Create it as public, or allow one that is public already.
    """
    return upload.push(Path(folder), repo, public)


def main(argv: Sequence[str]) -> None:
    print(call_with_flags(push, argv, positional=["folder", "repo"])[0])
