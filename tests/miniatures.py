"""Tiny datasets, laid out as they are downloaded or exported.

Every writer takes the folder to fill and returns it. `splits` maps each split to its number of images, or to its
scenes. The same numbers give the same scenes in every format.
"""

import json
from dataclasses import dataclass, replace
from xml.sax.saxutils import escape

import numpy as np
import yaml
from PIL import Image, ImageDraw

CLASSES = ("person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle")
FOG_DENSITIES = (0.005, 0.01, 0.02)
SPLITS = {"train": 4, "val": 2}
_CITYSCAPES_IDS = dict(zip(CLASSES, (24, 25, 26, 27, 28, 31, 32, 33), strict=True))
_BDD_NAMES = {"2018": {"motorcycle": "motor", "bicycle": "bike"}, "det_20": {"person": "pedestrian"}}


@dataclass(frozen=True)
class Scene:
    objects: tuple  # (class, (x1, y1, x2, y2)) for each
    crowds: tuple = ()  # the same, for the formats that have crowd regions
    size: tuple = (96, 64)
    timeofday: str = "daytime"

    def flagged(self):
        return [(*entry, False) for entry in self.objects] + [(*entry, True) for entry in self.crowds]


def make_scenes(count, seed=0, classes=CLASSES):
    """Each has a car, if that is a class, and one other object. Every second scene is at night."""
    rng = np.random.default_rng(seed)
    scenes = []
    for number in range(count):
        names = ("car" if "car" in classes else classes[0], classes[(seed + number) % len(classes)])
        objects = []
        for name, left in zip(names, (0, 48), strict=True):
            x, y, width, height = (int(value) for value in rng.integers((1, 1, 12, 12), (16, 24, 30, 36)))
            objects.append((name, (left + x, y, left + x + width, y + height)))
        scenes.append(Scene(tuple(objects), timeofday="night" if number % 2 else "daytime"))
    return scenes


def save_image(path, scene=None, fog=0):
    scene = scene or Scene(())
    image = Image.new("RGB", scene.size, (90, 100, 110) if scene.timeofday == "daytime" else (10, 10, 20))
    for name, (x1, y1, x2, y2), _ in scene.flagged():
        colour = tuple(np.random.default_rng(list(name.encode())).integers(0, 256, 3).tolist())
        if x2 - x1 >= 1 and y2 - y1 >= 1:
            ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), fill=colour)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.blend(image, Image.new("RGB", scene.size, (220, 220, 220)), fog * 30).save(path)
    return path


def save_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def save_json(path, content):
    return save_text(path, json.dumps(content, indent=1))


def _named_scenes(splits, classes=CLASSES):
    """For each split, its scenes by stem."""
    for seed, (split, scenes) in enumerate(splits.items()):
        own = make_scenes(scenes, seed, classes) if isinstance(scenes, int) else scenes
        yield split, {f"{split}_{number:06d}": scene for number, scene in enumerate(own)}


def write_images(root, count=4):
    for number, scene in enumerate(make_scenes(count)):
        save_image(root / f"{number:06d}.png", scene)
    return root


def _cityscapes_images(stem, fogs):
    for fog in fogs:
        kind = "leftImg8bit_foggy" if fog else "leftImg8bit"
        yield fog, kind, f"town/{stem}_000019_{kind}{f'_beta_{fog}' if fog else ''}.png"


def write_cityscapes(root, splits=SPLITS, fogs=(0,), masks=True, polygons=True):
    """`fogs` are the densities of the images to write; 0 is clear."""
    for split, scenes in _named_scenes(splits):
        for stem, scene in scenes.items():
            for fog, kind, name in _cityscapes_images(stem, fogs):
                save_image(root / kind / split / name, replace(scene, timeofday="daytime"), fog)
            labels = root / "gtFine" / split / "town"
            mask, outlines = np.full(scene.size[::-1], 7, np.uint16), []  # 7 is road
            for instance, (name, (x1, y1, x2, y2), crowd) in enumerate(scene.flagged()):
                mask[y1:y2, x1:x2] = _CITYSCAPES_IDS[name] if crowd else _CITYSCAPES_IDS[name] * 1000 + instance
                outlines.append({"label": name + "group" * crowd, "polygon": [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]})
            if polygons:
                road = {"label": "road", "polygon": [[0, 0], [9, 0], [9, 9]]}
                content = {"imgWidth": scene.size[0], "imgHeight": scene.size[1], "objects": [road, *outlines]}
                save_json(labels / f"{stem}_000019_gtFine_polygons.json", content)
            if masks:
                labels.mkdir(parents=True, exist_ok=True)
                Image.fromarray(mask).save(labels / f"{stem}_000019_gtFine_instanceIds.png")
    return root


def write_foggy_cityscapes(root, splits=SPLITS):
    """All three densities and `gtFine`, without the clear images."""
    return write_cityscapes(root, splits, fogs=FOG_DENSITIES)


def write_bdd100k(root, splits=SPLITS, release="det_20", per_image=False):
    """`release` is "det_20" or "2018". Every second image is at night."""
    for split, scenes in _named_scenes(splits):
        frames = []
        for stem, scene in scenes.items():
            save_image(root / "images" / "100k" / split / f"{stem}.jpg", scene)
            labels = [
                {
                    "category": _BDD_NAMES[release].get(name, name),
                    "attributes": {"occluded": False, "crowd": crowd},
                    "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1},
                }
                for name, (x1, y1, x2, y2), crowd in scene.flagged()
            ]
            if release == "2018":
                labels.append({"category": "lane", "poly2d": [{"vertices": [[1, 2], [3, 4]], "types": "LL"}]})
            frame = {"name": f"{stem}.jpg", "attributes": {"weather": "clear", "timeofday": scene.timeofday}}
            frames.append(frame | ({"labels": labels} if labels else {}))
            if per_image:
                clip = frame | {"name": stem, "frames": [{"timestamp": 10000, "objects": labels}]}
                save_json(root / "labels" / "100k" / split / f"{stem}.json", clip)
        if not per_image:
            file = f"det_20/det_{split}.json" if release == "det_20" else f"bdd100k_labels_images_{split}.json"
            save_json(root / "labels" / file, frames)
    return root


def voc_xml(stem, scene):
    objects = "".join(
        f"<object><name>{escape(name)}</name><difficult>0</difficult><bndbox>\n"
        f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in scene.objects
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*scene.size)
    return f"<annotation>\n<filename>{stem}.jpg</filename>\n{size}\n{objects}</annotation>\n"


def write_voc(root, splits=SPLITS, classes=CLASSES, lists=True):
    for split, scenes in _named_scenes(splits, classes):
        for stem, scene in scenes.items():
            save_image(root / "JPEGImages" / f"{stem}.jpg", scene)
            save_text(root / "Annotations" / f"{stem}.xml", voc_xml(stem, scene))
        if lists:
            save_text(root / "ImageSets" / "Main" / f"{split}.txt", "\n".join(scenes))
    return root


def write_sim10k(root, count=4):
    write_voc(root / "VOC2012", {"train": count}, classes=("car", "motorbike", "person"), lists=False)
    return root


def write_kitti(root, splits=SPLITS):
    """Crowd regions become DontCare."""
    for split, scenes in _named_scenes(splits):
        for stem, scene in scenes.items():
            save_image(root / split / "image_2" / f"{stem}.png", scene)
            rows = [
                f"{'DontCare' if crowd else name} 0.00 0 -1.5 {' '.join(map(str, box))} 1 1 4 0 1 40 -1.5\n"
                for name, box, crowd in scene.flagged()
            ]
            save_text(root / split / "label_2" / f"{stem}.txt", "".join(rows))
    return root


def coco_content(scenes, classes=CLASSES):
    """Of scenes by file name."""
    images, annotations = [], []
    for image_id, (name, scene) in enumerate(scenes.items(), 1):
        images.append({"id": image_id, "file_name": name, "width": scene.size[0], "height": scene.size[1]})
        for label, (x1, y1, x2, y2), crowd in scene.flagged():
            entry = {"id": len(annotations) + 1, "image_id": image_id, "category_id": classes.index(label) + 1}
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": int(crowd)}
            annotations.append(entry | box)
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(root, splits=SPLITS, classes=CLASSES):
    for split, scenes in _named_scenes(splits, classes):
        files = {save_image(root / split / f"{stem}.png", scene).name: scene for stem, scene in scenes.items()}
        save_json(root / "annotations" / f"instances_{split}.json", coco_content(files, classes))
    return root


def write_cocostyle(root, splits=SPLITS):
    """The four folders that MRT and DRU document: cityscapes, foggy_cityscapes, sim10k and bdd100k."""
    for split, scenes in _named_scenes(splits):
        files = {"cityscapes": {}, "foggy_cityscapes": {}, "sim10k": {}, "bdd100k_daytime": {}}
        for stem, scene in scenes.items():
            for fog, kind, name in _cityscapes_images(stem, (0, *FOG_DENSITIES)):
                dataset = "foggy_cityscapes" if fog else "cityscapes"
                save_image(root / dataset / kind / split / name, replace(scene, timeofday="daytime"), fog)
                files[dataset][name] = scene
            for dataset in ("sim10k", "bdd100k"):
                save_image(root / dataset / "JPEGImages" / f"{stem}.jpg", scene)
            files["sim10k"][f"{stem}.jpg"] = scene
            if scene.timeofday == "daytime":
                files["bdd100k_daytime"][f"{stem}.jpg"] = scene
        for dataset, own in files.items():
            folder = root / dataset.removesuffix("_daytime") / "annotations"
            save_json(folder / f"{dataset}_{split}_cocostyle.json", coco_content(own))
    return root


def yolo_rows(scene, classes=CLASSES):
    width, height = scene.size
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
        f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
        for name, (x1, y1, x2, y2) in scene.objects
    )


def write_yolo(root, splits=SPLITS, classes=CLASSES):
    for split, scenes in _named_scenes(splits, classes):
        for stem, scene in scenes.items():
            save_image(root / "images" / split / f"{stem}.png", scene)
            save_text(root / "labels" / split / f"{stem}.txt", yolo_rows(scene, classes))
    settings = {split: f"images/{split}" for split in splits} | {"names": list(classes)}
    save_text(root / "data.yaml", yaml.safe_dump(settings, sort_keys=False))
    return root


def write_darknet(root, splits=SPLITS, classes=CLASSES):
    for split, scenes in _named_scenes(splits, classes):
        for stem, scene in scenes.items():
            save_image(root / "obj" / f"{stem}.jpg", scene)
            save_text(root / "obj" / f"{stem}.txt", yolo_rows(scene, classes))
        save_text(root / f"{split}.txt", "".join(f"data/obj/{stem}.jpg\n" for stem in scenes))
    save_text(root / "obj.names", "\n".join(classes))
    return root
