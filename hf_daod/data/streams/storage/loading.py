"""`load_dataset(streaming=True)` on a store's files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any
from unittest import mock

import datasets
from datasets.data_files import DataFilesList

from hf_daod.core.errors import UserError
from hf_daod.data.streams.storage.stores import Store

_SETTINGS = RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Making a stream would import torch, which takes seconds, and report to a server even for local files."""
    wanted: dict[str, Any] = {"HF_UPDATE_DOWNLOAD_COUNTS": False, "TORCH_AVAILABLE": "torch" in sys.modules}
    with _SETTINGS, mock.patch.multiple(datasets.config, **wanted):
        yield


def load(builder: str, store: Store, path: str, typed: bool = False, **options: Any) -> datasets.IterableDataset:
    """One file, so that it doesn't get another's types and class names. Its images stay undecoded.

    Unless `typed`, values are the file's own: types guessed from the first rows would cut later boxes to integers.
    """
    files = {"train": DataFilesList([store.url(path)], [()])}
    with quietly(), TemporaryDirectory() as locks:
        dataset = datasets.load_dataset(builder, data_files=files, cache_dir=locks, streaming=True, **options)["train"]
        dataset.info.features = dataset.features if typed else None
        return dataset.decode(False) if dataset.features else dataset


@contextmanager
def reporting_damage(where: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each builder's parser has its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"Can't read {where} ({cause}). Mend or replace it.") from error
