"""A run replaces or removes only what it wrote, and only while that is as it was written."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_daod.core.files import move_flushed, remove_draft_of, scratch_folder
from hf_daod.core.ownership import Ledger
from hf_daod.core.run_folder import RunFolder
from hf_daod.reporting.upload import CARD, NEW_CARD, SETTINGS, WEIGHTS

logger = logging.getLogger(__name__)

MODEL_FILES = (WEIGHTS, *SETTINGS)
_OUTDATED = f"The weights in this folder were replaced after {CARD} was written. Update it, then delete this file.\n"


def _marked(path: Path, mark: str) -> Path:
    return path.with_name(f"{path.stem}.{mark}{path.suffix}")


def free_name(path: Path, mark: str) -> Path:
    while os.path.lexists(path):
        path = _marked(path, mark)
    return path


class OwnFiles:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._drafts = folder, folder.path / "results"
        self._ledger = Ledger(folder.ledger)

    def remove_drafts(self) -> None:
        """What a killed run left."""
        for path in (self._drafts, self._folder.ledger):
            remove_draft_of(path)

    def vacate(self, path: Path) -> None:
        """Free a place that the run reads back."""
        if self._ledger.is_users(path):
            kept = path.rename(free_name(path, "edited"))
            logger.warning("%s was edited, and the run needs its place. Your version is now %s.", path, kept.name)
        path.unlink(missing_ok=True)

    def _place_for(self, path: Path) -> Path:
        if path.name in MODEL_FILES or path == self._folder.summary:
            if self._ledger.is_users(path):
                self.vacate(path)
            return path
        place = path
        while self._ledger.is_users(place):
            place = _marked(place, "new")
        if place != path:
            remedy = " Before a push, bring yours up to date and delete that one." * (path.name == CARD)
            logger.warning("Keeping your %s. The run's own is %s.%s", path, place.name, remedy)
        return place

    def _withdraw_card(self, model: Path, scratch: Path) -> None:
        """Before its weights are replaced. An edited card stays, with a note beside it that stops a push."""
        self.remove(model / CARD, model / NEW_CARD)
        if (model / CARD).exists() and not (model / NEW_CARD).exists():
            (note := scratch / NEW_CARD).write_text(_OUTDATED, encoding="utf-8")
            self._ledger.enter([note])
            move_flushed(note, model / NEW_CARD)
            logger.warning("Keeping your %s, which now describes other weights.", model / CARD)

    @contextmanager
    def writing(self) -> Iterator[RunFolder]:
        """Yield an empty twin of the run's folder. Each file written there then goes to its place in the real one."""
        with scratch_folder(self._drafts, self._folder.path) as scratch:
            yield RunFolder(scratch)
            drafts = sorted(filter(Path.is_file, scratch.rglob("*")))
            self._ledger.enter(drafts)
            places = [self._folder.path / draft.relative_to(scratch) for draft in drafts]
            for model in (place.parent for place in places if place.name == WEIGHTS):
                self._withdraw_card(model, scratch)
            for draft, place in zip(drafts, places, strict=True):
                move_flushed(draft, self._place_for(place))

    def remove(self, *files: Path) -> None:
        """Those that are edited stay."""
        for path in filter(self._ledger.is_ours, files):
            path.unlink()

    def remove_model(self, model: Path) -> None:
        """An edited or added file stays, and so then does the folder."""
        self.remove(*(model / name for name in (*MODEL_FILES, NEW_CARD)))
        with suppress(OSError):
            model.rmdir()
