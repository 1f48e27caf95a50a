"""Animations and stacks, of which only the first picture is read."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hf_daod.core.grouping import grouped
from hf_daod.data.files.cache import Arrays, cached_arrays
from hf_daod.data.images.decoding import UnreadableImage, has_several_pages

_MAY_HAVE_PAGES = {".gif", ".tif", "tiff", ".png", "webp", "avif"}  # the last four letters
_MOST_OPENED = 500  # of each suffix. Of more, all are opened only if so many show that some have pages.


def _is_paged(path: str) -> bool:
    with suppress(UnreadableImage):  # whoever decodes it reports it
        return has_several_pages(path)
    return False


def _paged(paths: Sequence[str]) -> list[str]:
    def derive() -> Arrays:
        return {"rows": np.flatnonzero(list(map(_is_paged, paths)))}

    if len(paths) <= _MOST_OPENED:
        return list(filter(_is_paged, paths))
    if not any(map(_is_paged, paths[:: -(-len(paths) // _MOST_OPENED)])):
        return []
    return [paths[row] for row in cached_arrays("pages", paths, derive)["rows"]]


def with_several_pages(paths: Sequence[str]) -> list[str]:
    by_kind = grouped((end, path) for path in paths if (end := path[-4:].lower()) in _MAY_HAVE_PAGES)
    return [path for own in by_kind.values() for path in _paged(own)]
