"""Cheap fingerprints of a run's inputs, and what a run does when they change. Times and paths don't count."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import xxhash

from hf_daod.core.files import file_digest
from hf_daod.core.records import Dataset, Frame, Record
from hf_daod.data.external_labels import pseudo_label_files
from hf_daod.data.indexed import listed
from hf_daod.data.joining import Interleaved
from hf_daod.models.locations import model_folder

_IMAGES_READ = 64  # of the others, only the name and the length count
_VIDEO_PLACES, _VIDEO_BYTES = 16, 4096  # that are read of a video, and at each of them
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "config.json", "*processor_config.json")


@dataclass(frozen=True)
class Fingerprint:
    parts: dict[str, str]  # a digest by what it covers, such as "labels"
    images: int = 0
    samples: dict[str, str] = field(default_factory=dict)  # the digests of a few image files, by name


def _digest_if_readable(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError:
        return ""


def _video_digest(path: Path) -> str:
    length = path.stat().st_size
    digest = xxhash.xxh3_128(b"%d" % length)
    with suppress(OSError), path.open("rb") as file:
        for place in range(_VIDEO_PLACES):
            file.seek(length * place // _VIDEO_PLACES)
            digest.update(file.read(_VIDEO_BYTES))
    return digest.hexdigest()


def _of_several(prints: list[Fingerprint]) -> Fingerprint:
    parts = {f"{part} of number {n}": digest for n, own in enumerate(prints, 1) for part, digest in own.parts.items()}
    samples = {f"{n}/{name}": digest for n, own in enumerate(prints, 1) for name, digest in own.samples.items()}
    return Fingerprint(parts, sum(own.images for own in prints), samples)


def of_dataset(dataset: Dataset) -> Fingerprint:
    if isinstance(dataset, Interleaved):
        return _of_several(list(map(of_dataset, dataset.parts)))
    if dataset.revision is not None:
        return Fingerprint({"revision": dataset.revision})
    files, labels, samples = xxhash.xxh3_128(), xxhash.xxh3_128(ascii(dataset.classes).encode()), {}
    stride = -(-(dataset.size or 1) // _IMAGES_READ)
    video_digest = cache(_video_digest)
    for number, record in enumerate(listed(dataset)):
        if isinstance(frame := record.image, Frame):
            samples[frame.video_name] = video_digest(frame.video)
            files.update(os.fsencode(f"{record.name}\0{samples[frame.video_name]}"))
            continue
        assert isinstance(record.image, Path), "only a stream has images that are no files"
        files.update(os.fsencode(f"{record.name}\0{record.image.stat().st_size}\0"))
        if number % stride == 0:
            samples[record.name] = _digest_if_readable(record.image)
            files.update(samples[record.name].encode())
        if (objects := record.annotations) is not None:
            labels.update(b"%d;" % len(objects.labels) + b"".join(own.tobytes() for own in vars(objects).values()))
    return Fingerprint({"images": files.hexdigest(), "labels": labels.hexdigest()}, dataset.size or 0, samples)


def of_files(model: str | None, pseudo_labels: str | None, labeller: str | None = None) -> dict[str, Fingerprint]:
    """By flag. A model on the Hub has none."""
    prints = {}
    for role, own in {"model": model, "labeller": labeller}.items():
        if files := [path for pattern in _MODEL_FILES if own for path in Path(model_folder(own)).glob(pattern)]:
            prints[role] = Fingerprint({path.name: _digest_if_readable(path) for path in files})
    if pseudo_labels is not None:
        with suppress(OSError, ValueError):  # its reader says what is wrong with it
            digests = {str(path): file_digest(path) for path in pseudo_label_files(pseudo_labels)}
            whole, *others = digests.values()
            if others:
                named = [(os.path.basename(path), digest) for path, digest in digests.items()]
                whole = xxhash.xxh3_128_hexdigest(ascii(named).encode())
            prints["pseudo_labels"] = Fingerprint({"detections": whole})
    return prints


def changes(then: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint]) -> dict[str, str]:
    """By flag, a clause that says what differs."""
    found = {}
    for role in (role for role in now if role in then and now[role].parts != then[role].parts):
        old, new = then[role], now[role]
        parts = [part for part in old.parts | new.parts if old.parts.get(part) != new.parts.get(part)]
        counts = f" ({old.images:,} images then, {new.images:,} now)" * (old.images != new.images)
        found[role] = f"--{role} has changed in its {' and '.join(parts)}{counts}"
    return found


def _local_records(dataset: Dataset) -> Iterator[Record]:
    for part in dataset.parts if isinstance(dataset, Interleaved) else [dataset]:
        yield from listed(part) if part.revision is None else ()


def is_replaced(then: Fingerprint, dataset: Dataset) -> bool:
    """Whether none of the sampled images is left. Repaired, thinned or extended data keeps some."""
    names, digests = {name.rpartition("/")[2] for name in then.samples}, set(then.samples.values())
    video_digest = cache(_video_digest)

    def is_left(record: Record) -> bool:
        if isinstance(image := record.image, Frame):
            return video_digest(image.video) in digests
        sampled = record.name.rpartition("/")[2] in names
        return sampled and isinstance(image, Path) and _digest_if_readable(image) in digests

    return bool(names) and not any(map(is_left, _local_records(dataset)))
