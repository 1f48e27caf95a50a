"""Short runs of the reference detector."""

import hf_daod
from tests import reference
from tests.miniatures import write_coco

CLASSES = ("rectangle", "ellipse", "triangle")


def write_shapes(root):
    """A COCO dataset of the reference detector's classes."""
    return write_coco(root, {"train": 6, "val": 4}, CLASSES)


def adapt(recipe, output, **options):
    defaults = {"model": reference.DETECTOR, "steps": 3, "batch_size": 2, "log_with": "none", "workers": 0}
    return hf_daod.adapt(recipe, output=output, **defaults | options)
