"""Models that were trained as transformers' object-detection guide does: python -m benchmarks.families.guide

A small model of each family learns coloured blocks through a padding processor and `Trainer`. It is scored the guide's
way and ours. Then it adapts, and its export's boxes are compared with the card's snippet and with ONNX Runtime.
"""

import argparse
import contextlib
import copy
import io
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

import hf_daod
from benchmarks.families.models import SMALL_OF_EACH, write_model
from benchmarks.machine import describe
from hf_daod.core.boxes import to_corners
from hf_daod.core.records import Annotations, Detections
from hf_daod.evaluation.scoring import score
from hf_daod.models.families.catalog import as_detector
from hf_daod.models.parts import norms

CLASSES, SIDE = ("red", "blue"), 64
CANVAS = {"height": SIDE, "width": SIDE}
QUERIES = 4  # with more, dense attention takes many thousands of steps to learn
_SHAPES = ((96, 64), (64, 96), (96, 48), (80, 64))  # width and height


def write_blocks(folder: Path, count: int, seed: int, haze: float = 0) -> list[tuple[Image.Image, dict[str, Any]]]:
    """A COCO dataset. Also gives each image with its annotations, as a processor takes them."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, examples, objects = np.random.default_rng(seed), [], []
    for number in range(count):
        size = np.array(_SHAPES[number % len(_SHAPES)])
        image = Image.fromarray(rng.integers(100, 160, (*size[::-1], 3), np.uint8))
        sides, label = rng.integers(18, 32, 2), int(rng.integers(len(CLASSES)))
        corner = rng.integers(0, size - sides)
        ImageDraw.Draw(image).rectangle([*corner, *(corner + sides - 1)], CLASSES[label])
        image = Image.blend(image, Image.new("RGB", image.size, "silver"), haze)
        image.save(folder / f"{number}.png")
        box = {"bbox": [*corner.tolist(), *sides.tolist()], "area": int(sides.prod()), "category_id": label}
        objects.append({"id": number, "image_id": number, "iscrowd": 0, **box})
        examples.append((image, {"image_id": number, "annotations": objects[-1:]}))
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(count)]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
    return examples


def processed(processor: Any, examples: list[Any], keeps_mask: bool) -> list[dict[str, Any]]:
    keys = ("pixel_values", "labels") + ("pixel_mask",) * keeps_mask
    batches = (processor(images=[image], annotations=[objects], return_tensors="pt") for image, objects in examples)
    return [{key: batch[key][0] for key in keys} for batch in batches]


def collated(rows: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return {key: own if key == "labels" else torch.stack(own) for key, own in columns.items()}


def make_teachable(model: Any, pixels: torch.Tensor) -> None:
    """The guide starts from a pretrained model. From transformers' random weights, some learn almost nothing."""
    detector = as_detector(copy.deepcopy(model))
    norms.measure(detector.network.eval(), pixels)  # they are frozen, and the features would vanish
    if not detector.has_deformable_attention:  # as DETR's own code begins
        for module in detector.modules():
            if isinstance(module, torch.nn.Linear):
                torch.nn.init.xavier_uniform_(module.weight)
            elif isinstance(module, torch.nn.Embedding):
                module.reset_parameters()
    model.load_state_dict(detector.stock.state_dict())


def trained(start: Path, processor: Any, rows: list[dict[str, Any]], steps: int, output: Path) -> Path:
    settings = transformers.TrainingArguments(
        str(output),
        max_steps=steps,
        learning_rate=5e-4,
        lr_scheduler_type="cosine",
        max_grad_norm=0.01,
        remove_unused_columns=False,
        save_steps=steps,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = transformers.AutoModelForObjectDetection.from_pretrained(start).requires_grad_(True)
    make_teachable(model, collated(rows)["pixel_values"])
    transformers.Trainer(model, settings, collated, rows, processing_class=processor).train()
    return output / f"checkpoint-{steps}"


@torch.no_grad()
def guides_score(checkpoint: Path, processor: Any, rows: list[dict[str, Any]]) -> float:
    """Boxes and labels both stay fractions of the canvas."""
    batch = collated(rows)
    labels = batch.pop("labels")
    output = transformers.AutoModelForObjectDetection.from_pretrained(checkpoint).eval()(**batch)
    results = processor.post_process_object_detection(output, 0, [(SIDE, SIDE)] * len(rows))
    found = [Detections(*(own[key].numpy() for key in ("boxes", "labels", "scores"))) for own in results]
    plain = np.zeros(1, bool), np.zeros(1, bool), np.ones(1)
    truths = [
        Annotations(SIDE * to_corners(own["boxes"]).numpy(), own["class_labels"].numpy(), *plain) for own in labels
    ]
    return score(truths, found, CLASSES).AP50


def box_by_card(model: Path, image: Path) -> list[float]:
    """The best, whatever its score."""
    snippet = re.search(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)[1]
    snippet = snippet.replace("ORG/NAME", str(model)).replace("image.jpg", str(image))
    exec(re.sub(r"\(output, [\d.]+,", "(output, 0,", snippet), names := {})
    return list(max(names["objects"], key=lambda own: own["score"])["box"].values())


def box_by_onnx(model: Path, image: Path) -> list[float]:
    path = hf_daod.export(model, model.parent / "model.onnx")
    import onnxruntime  # after the export, which turns its telemetry off

    session, picture = onnxruntime.InferenceSession(path), Image.open(image)
    inputs = transformers.AutoImageProcessor.from_pretrained(model)(picture, return_tensors="pt")
    logits, boxes = session.run(None, {own.name: inputs[own.name].numpy() for own in session.get_inputs()})
    scores = torch.from_numpy(logits[0])
    scores = scores.softmax(-1)[:, :-1] if scores.shape[1] > len(CLASSES) else scores
    mask = inputs["pixel_mask"][0].float()
    canvas = torch.tensor([picture.width / mask[0].mean(), picture.height / mask[:, 0].mean()] * 2)
    return (to_corners(torch.from_numpy(boxes[0]))[scores.amax(1).argmax()] * canvas).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=SMALL_OF_EACH, default=list(SMALL_OF_EACH))
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--keep_mask", action="store_true", help="which the guide drops")
    parser.add_argument("--output", type=Path, default=Path("runs/guide"))
    options = parser.parse_args()
    train, val = (write_blocks(options.output / name, n, n) for name, n in (("train", 400), ("val", 100)))
    write_blocks(hazy := options.output / "hazy", 40, 40, haze=0.3)
    print(describe("cpu"))
    for family in options.families:
        folder = options.output / f"{family}{'-masked' * options.keep_mask}"
        own, sides = SMALL_OF_EACH[family]
        start = write_model(family, {family: (own | {"num_queries": QUERIES}, sides)}, CLASSES, folder / "random")
        size = {"max_height": SIDE, "max_width": SIDE}
        processor = transformers.AutoImageProcessor.from_pretrained(start, size=size, do_pad=True, pad_size=CANVAS)
        with contextlib.redirect_stdout(io.StringIO()):
            checkpoint = trained(
                start, processor, processed(processor, train, options.keep_mask), options.steps, folder
            )
            theirs = guides_score(checkpoint, processor, processed(processor, val, options.keep_mask))
            ours = hf_daod.evaluate(options.output / "val", checkpoint).AP50
            brief = {"steps": 10, "select": "last", "teacher": {"second_opinion": "none"}, "report": False}
            hf_daod.adapt(model=checkpoint, target=hazy, output=folder / "run", **brief)
            export, image = folder / "run" / "model", hazy / "0.png"
            best = hf_daod.Predictor(export, threshold=0)(image).boxes[0]
            limits = Image.open(image).size * 2
            errors = [np.abs(np.clip(way(export, image), 0, limits) - best).max() for way in (box_by_card, box_by_onnx)]
        padding = json.loads((export / "config.json").read_text()).get("detection_padding", "visible")
        print(
            f"{family}: AP50 {theirs:.1f} by the guide, {ours:.1f} here; padding {padding}; the export's best box is "
            f"off by {errors[0]:.3f} pixels in the card's snippet and {errors[1]:.3f} in ONNX Runtime",
            flush=True,
        )


if __name__ == "__main__":
    main()
