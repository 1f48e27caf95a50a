"""Images of mixed sizes with the shapes that the reference detector knows."""

import io

import numpy as np
from PIL import Image, ImageDraw

from tests.data.streams.miniatures import Frame
from tests.miniatures import Scene, coco_content, save_json

CLASSES = ("rectangle", "ellipse", "triangle")
_SIZES = ((128, 96), (96, 96), (112, 80))


def picture(number):
    """Two shapes on blurred colours."""
    random, size = np.random.default_rng(number), _SIZES[number % len(_SIZES)]
    image = Image.fromarray(random.integers(70, 190, (4, 5, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    draw, objects = ImageDraw.Draw(image), []
    for half in range(2):
        name, colour = str(random.choice(CLASSES)), tuple((255 * random.integers(0, 2, 3)).tolist())
        x, y, width, height = random.integers((1, 1, 26, 26), (8, 36, 40, 42)).tolist()
        x += half * size[0] // 2
        box = (x, y, x + width, y + height)
        if name == "triangle":
            draw.polygon([(x, box[3]), box[2:], (x + width // 2, y)], colour)
        else:
            getattr(draw, name)(box, colour)
        objects.append((name, box))
    return image, Scene(tuple(objects), size=size)


def write_labelled(folder, numbers):
    """Gives the COCO file."""
    folder.mkdir(parents=True)
    scenes = {}
    for number in numbers:
        image, scenes[f"{number}.png"] = picture(number)
        image.save(folder / f"{number}.png")
    return save_json(folder / "labels.json", coco_content(scenes, CLASSES))


def write_sheets(folder, side=9):
    """One large labelled image of side × side pictures."""
    folder.mkdir(parents=True, exist_ok=True)
    sheet, objects = Image.new("RGB", (128 * side, 96 * side)), []
    for number in range(side**2):
        (image, scene), corner = picture(3 * number), (128 * (number % side), 96 * (number // side))
        sheet.paste(image, corner)
        objects += [(name, tuple(np.add(box, corner * 2).tolist())) for name, box in scene.objects]
    sheet.save(folder / "sheet.png")
    save_json(folder / "labels.json", coco_content({"sheet.png": Scene(tuple(objects), size=sheet.size)}, CLASSES))
    return folder


def write_unlabelled(folder, shapes, empty=0, unreadable=0):
    """An empty image gives no pseudo-label."""
    folder.mkdir(parents=True)
    for number in range(shapes):
        picture(100 + number)[0].save(folder / f"a{number}.png")
    for number in range(empty):
        Image.new("RGB", _SIZES[number % len(_SIZES)], (120 + number, 120, 120)).save(folder / f"empty{number}.png")
    for number in range(unreadable):
        (folder / f"torn{number}.png").write_bytes((folder / "a0.png").read_bytes()[:200])
    return folder


def frame(number, timeofday):
    """A row of a dataset that is shaped like BDD100k."""
    image, scene = picture(200 + number)
    image.save(content := io.BytesIO(), "JPEG")
    boxes = [[x1, y1, x2 - x1, y2 - y1] for _, (x1, y1, x2, y2) in scene.objects]
    return Frame(f"{timeofday}-{number}.jpg", content.getvalue(), scene.size, timeofday, boxes, [1] * len(boxes))
