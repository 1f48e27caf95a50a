"""Checkpoints: one safetensors file each, with everything but tensors as JSON in its header. Nothing is pickled."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_daod.core.errors import UserError
from hf_daod.core.files import atomic, remove_drafts

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    format_version: int
    replaced: dict[str, Tensor] = field(default_factory=dict)  # in place of the file's

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        tensors = load_file(self.path) | self.replaced
        return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def require_known_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this hf_daod reads up to {FORMAT_VERSION}. Upgrade hf_daod.")


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int

    def _paths(self) -> list[Path]:
        """Newest first. A copy that the user has given another name is not among them."""
        return sorted(self.folder.glob(f"step-{'[0-9]' * 9}.safetensors"), reverse=True)

    def save(self, step: int, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Older checkpoints go only once the new one is whole."""
        header = {"format_version": str(FORMAT_VERSION), "state": json.dumps(state)}
        with atomic(self.folder / f"step-{step:09d}.safetensors") as draft:
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, draft, header)
        for old in self._paths()[self.keep :]:
            old.unlink()

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint. A damaged one is set aside, so that it never counts among those kept."""
        remove_drafts(self.folder)  # the step of a save that was killed may never be saved again
        for path in self._paths():
            try:
                with safe_open(path, "pt") as file:
                    header = file.metadata() or {}
                require_known_format(int(header["format_version"]), path)
                return Checkpoint(path, json.loads(header["state"]), int(header["format_version"]))
            except (SafetensorError, KeyError, ValueError) as error:
                path.replace(path.with_suffix(".damaged"))
                before = "the checkpoint before it" if self._paths() else "the start of the stage"
                logger.warning("%s is damaged (%s). Falling back to %s.", path, error, before)
        return None
