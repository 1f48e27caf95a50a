"""Short runs of the reference detector."""

import torch
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

import hf_daod
from tests import reference
from tests.miniatures import write_coco

CLASSES = ("rectangle", "ellipse", "triangle")
WITHOUT_NETWORK = '{"teacher": {"second_opinion": "none"}}'  # as a config, so that a test's own options apply over it


def write_shapes(root):
    """A COCO dataset of the reference detector's classes."""
    return write_coco(root, {"train": 6, "val": 4}, CLASSES)


def adapt(recipe, output, **options):
    defaults = {
        "model": reference.DETECTOR,
        "steps": 3,
        "batch_size": 2,
        "log_with": "none",
        "workers": 0,
        "report": False,
    }
    defaults |= {"config": WITHOUT_NETWORK} if recipe == "adapt" else {}
    return hf_daod.adapt(recipe, output=output, **defaults | options)


def write_backbone(folder):
    """A tiny random DINOv2, in place of the second opinion's."""
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=4, num_attention_heads=2, mlp_ratio=1, image_size=28)
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessor().save_pretrained(folder)
    return folder
