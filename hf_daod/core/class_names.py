"""When two names mean one class."""

import re
import unicodedata
from collections.abc import Sequence

# Pascal VOC's words for COCO's classes, which published RT-DETR and D-FINE use.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}
_BETWEEN_WORDS = re.compile(r"(?<=[a-z])[ -](?=[a-z])")


def class_key(name: str) -> str:
    """The form in which names are compared: letter case doesn't count, and `_` is a space."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _loose_key(name: str) -> str:
    joined = _BETWEEN_WORDS.sub("", class_key(name))
    return _SYNONYMS.get(joined, joined)


def places_in(names: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """The first place of each wanted name. Another spelling counts only if neither list tells the two apart."""
    exact = {class_key(name): place for place, name in reversed(list(enumerate(names)))}
    taken = set(map(class_key, wanted))
    loose = {_loose_key(key): place for key, place in exact.items() if key not in taken}
    return [exact.get(class_key(name), loose.get(_loose_key(name))) for name in wanted]
