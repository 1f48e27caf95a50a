"""A run replaces or removes only what it wrote, and only while that is as it was written."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_daod.core.files import explaining_writes, file_digest, move_flushed, remove_draft_of, scratch_folder, write_text
from hf_daod.core.run_folder import RunFolder
from hf_daod.reporting.upload import CARD, NEW_CARD, SETTINGS, WEIGHTS

logger = logging.getLogger(__name__)

_MODEL_FILES = (WEIGHTS, *SETTINGS)
_OUTDATED = f"The weights in this folder were replaced after {CARD} was written. Update it, then delete this file.\n"


def _marked(path: Path, mark: str) -> Path:
    return path.with_name(f"{path.stem}.{mark}{path.suffix}")


def _free_name(path: Path, mark: str) -> Path:
    while os.path.lexists(path):
        path = _marked(path, mark)
    return path


class OwnFiles:
    """The ledger has a digest of all that the run ever wrote, so a copy of the folder is as good as the original.

    A file is entered before it takes its place, and so a killed run never takes its own file for the user's.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._drafts = folder, folder.path / "results"

    def _ledger(self) -> set[str]:
        return set(self._folder.ledger.read_text("ascii").split()) if self._folder.ledger.exists() else set()

    def _enter(self, files: list[Path]) -> None:
        write_text(self._folder.ledger, "\n".join(sorted(self._ledger() | set(map(file_digest, files)))))

    def _is_own(self, path: Path) -> bool:
        return path.is_file() and file_digest(path) in self._ledger()

    def _is_users(self, path: Path) -> bool:
        return os.path.lexists(path) and not self._is_own(path)

    def remove_drafts(self) -> None:
        """What a killed run left."""
        for path in (self._drafts, self._folder.ledger):
            remove_draft_of(path)

    def adopt(self) -> None:
        """Give a ledger to a run that began without one. Only a file's time can tell of an edit there."""
        folder = self._folder
        if folder.ledger.exists():
            return
        finished = folder.summary.stat().st_mtime if folder.summary.exists() else float("inf")
        models = [place / name for place in (folder.model, *folder.stages.glob("*")) for name in (*_MODEL_FILES, CARD)]
        results = [*models, folder.summary, folder.report, folder.picture]
        own = [path for path in results if path.is_file() and path.stat().st_mtime <= finished]
        # Copies lose their times, and a card is what people edit.
        for card in (path for path in own if path.name == CARD):
            with explaining_writes(card.parent):
                logger.info("The card so far is kept as %s.", shutil.copy(card, _free_name(card, "earlier")))
        self._enter(own + [folder.config] * folder.config.is_file())

    def vacate(self, path: Path) -> None:
        """Free a place that the run reads back."""
        if self._is_users(path):
            kept = path.rename(_free_name(path, "edited"))
            logger.warning("%s was edited, and the run needs its place. Your version is now %s.", path, kept.name)
        path.unlink(missing_ok=True)

    def _place_for(self, path: Path) -> Path:
        if path.name in _MODEL_FILES or path == self._folder.summary:
            if self._is_users(path):
                self.vacate(path)
            return path
        place = path
        while self._is_users(place):
            place = _marked(place, "new")
        if place != path:
            remedy = " Before a push, bring yours up to date and delete that one." * (path.name == CARD)
            logger.warning("Keeping your %s. The run's own is %s.%s", path, place.name, remedy)
        return place

    def _withdraw_card(self, model: Path, scratch: Path) -> None:
        """Before its weights are replaced. An edited card stays, with a note beside it that stops a push."""
        for name in (CARD, NEW_CARD):
            if self._is_own(model / name):
                (model / name).unlink()
        if (model / CARD).exists() and not (model / NEW_CARD).exists():
            (note := scratch / NEW_CARD).write_text(_OUTDATED, encoding="utf-8")
            self._enter([note])
            move_flushed(note, model / NEW_CARD)
            logger.warning("Keeping your %s, which now describes other weights.", model / CARD)

    @contextmanager
    def writing(self) -> Iterator[RunFolder]:
        """Yield an empty twin of the run's folder. Each file written there then goes to its place in the real one."""
        with scratch_folder(self._drafts, self._folder.path) as scratch:
            yield RunFolder(scratch)
            drafts = sorted(filter(Path.is_file, scratch.rglob("*")))
            self._enter(drafts)
            places = [self._folder.path / draft.relative_to(scratch) for draft in drafts]
            for model in (place.parent for place in places if place.name == WEIGHTS):
                self._withdraw_card(model, scratch)
            for draft, place in zip(drafts, places, strict=True):
                move_flushed(draft, self._place_for(place))

    def remove_model(self, model: Path) -> None:
        """An edited or added file stays, and so then does the folder."""
        for path in filter(self._is_own, (model / name for name in (*_MODEL_FILES, NEW_CARD))):
            path.unlink()
        with suppress(OSError):
            model.rmdir()
