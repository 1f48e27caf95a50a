"""Short ways to open a stream and to compare what it gives."""

from itertools import islice

from hf_daod.data.options import DataOptions
from hf_daod.data.streams.opening import open_stream

LAYOUTS = ("parquet", "webdataset", "zip", "imagefolder", "fiftyone")


def opened(location, *, purpose="train", labels=True, **options):
    return open_stream(location, DataOptions(**options), purpose=purpose, labels=labels)


def written(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def content(record):
    if callable(record.image):
        return record.image()
    return record.image if isinstance(record.image, bytes) else record.image.read_bytes()


def number(record):
    """Of a miniature's frame."""
    return int(record.name.rpartition("/")[2].removesuffix(".jpg"))


def taken(stream, count):
    """The next records of an endless stream as plain values, each with its cursor."""
    return [
        ((record.name, record.id, content(record), record.annotations and record.annotations.boxes.tolist()), cursor)
        for record, cursor in islice(stream, count)
    ]
