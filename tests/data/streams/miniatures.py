"""Small generated datasets shaped like BDD100k, in each streamed layout, as {path: content}."""

import io
import json
import tarfile
import zipfile
from dataclasses import dataclass

import numpy as np
from PIL import Image

CLASSES = ("bus", "car", "person")
TIMES = ("daytime", "night", "daytime", "dawn/dusk")  # in turn, so half of the frames are by day


@dataclass(frozen=True)
class Frame:
    name: str
    content: bytes
    size: tuple  # width, height
    timeofday: str
    boxes: list  # x, y, width, height in pixels
    labels: list  # into CLASSES

    @property
    def objects(self):
        return {"bbox": self.boxes, "category": [CLASSES[label] for label in self.labels]}


def frames(count, *, first=0, size=(96, 64), corrupt=()):
    """Noise with two coloured rectangles. Frames whose time of day is in `corrupt` are no images at all."""
    made = []
    for number in range(first, first + count):
        random = np.random.default_rng(number)
        pixels = random.integers(0, 90, (size[1], size[0], 3), dtype=np.uint8)
        boxes, labels = [], [number % 3, (number + 1) % 3]
        for label in labels:
            width, height = (int(random.integers(side // 6, side // 3)) for side in size)
            x, y = int(random.integers(size[0] - width)), int(random.integers(size[1] - height))
            pixels[y : y + height, x : x + width, label] = 255
            boxes.append([float(x), float(y), float(width), float(height)])
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
        time = TIMES[number % len(TIMES)]
        content = b"not an image" if time in corrupt else encoded.getvalue()
        made.append(Frame(f"{number:06}.jpg", content, size, time, boxes, labels))
    return made


def parquet_of(rows, *, features=None, group_rows=5):
    """`rows` as a parquet file. `features` are described in its metadata, as `datasets` does."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pylist(rows, schema=features and features.arrow_schema)
    pq.write_table(table, file := io.BytesIO(), row_group_size=group_rows)
    return file.getvalue()


def parquet(frames, *, group_rows=5):
    import datasets

    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"), length=4)),
        "category": datasets.List(datasets.ClassLabel(names=list(CLASSES))),
    }
    features = datasets.Features(image=datasets.Image(), timeofday=datasets.Value("string"), objects=objects)
    rows = [
        {
            "image": {"bytes": frame.content, "path": frame.name},
            "timeofday": frame.timeofday,
            "objects": {"bbox": frame.boxes, "category": frame.labels},
        }
        for frame in frames
    ]
    return parquet_of(rows, features=features, group_rows=group_rows)


def dataset(frames):
    """As a `datasets.Dataset`."""
    import datasets
    import pyarrow.parquet as pq

    return datasets.Dataset(pq.read_table(io.BytesIO(parquet(frames))))


def tar_of(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def webdataset(frames):
    members = {}
    for frame in frames:
        members[frame.name] = frame.content
        notes = {"timeofday": frame.timeofday, "objects": frame.objects}
        members[frame.name.replace(".jpg", ".json")] = json.dumps(notes).encode()
    return tar_of(members)


def zip_of(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def image_folder(frames):
    rows = [{"file_name": frame.name, "timeofday": frame.timeofday, "objects": frame.objects} for frame in frames]
    return {frame.name: frame.content for frame in frames} | {
        "metadata.jsonl": "\n".join(map(json.dumps, rows)).encode()
    }


def fiftyone_sample(frame):
    detections = [
        {"label": CLASSES[label], "bounding_box": (np.array(box) / (frame.size * 2)).tolist()}
        for box, label in zip(frame.boxes, frame.labels, strict=True)
    ]
    return {
        "filepath": f"data/{frame.name}",
        "metadata": {"width": frame.size[0], "height": frame.size[1]},
        "timeofday": {"label": frame.timeofday},
        "detections": {"detections": detections},
    }


def fiftyone(frames, samples=None):
    index = {"samples": samples or [fiftyone_sample(frame) for frame in frames]}
    return {f"data/{frame.name}": frame.content for frame in frames} | {"samples.json": json.dumps(index).encode()}


def bdd100k_files(images, layout="parquet", *, validation=0, files=3, size=(96, 64), corrupt=()):
    """`images` training frames in `files` files, and `validation` more in one. FiftyOne's layout has no splits.

    `layout` is "parquet", "webdataset", "zip", "imagefolder" or "fiftyone".
    """
    train = frames(images, size=size, corrupt=corrupt)
    if layout == "fiftyone":
        return fiftyone(train)
    groups = {"train": [train[images * index // files : images * (index + 1) // files] for index in range(files)]}
    if validation:
        groups["validation"] = [frames(validation, first=images, size=size, corrupt=corrupt)]
    made = {}
    for split, parts in groups.items():
        for index, part in enumerate(parts):
            stem = f"data/{split}-{index:05}-of-{len(parts):05}"
            if layout == "parquet":
                made[f"{stem}.parquet"] = parquet(part)
            elif layout == "webdataset":
                made[f"{stem}.tar"] = webdataset(part)
            elif layout == "zip":
                made[f"{stem}.zip"] = zip_of(image_folder(part))
            else:
                made |= {f"{split}/{index}/{name}": content for name, content in image_folder(part).items()}
    return made
