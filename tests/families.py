"""A tiny random model of each family that can be trained, with the classes of `tests.runs`."""

import torch
import transformers

from hf_daod.models.families.catalog import FAMILIES, family_of
from hf_daod.models.parts.class_heads import label_fields
from hf_daod.models.parts.norms import batch_norms
from tests.kernels import detectors
from tests.runs import CLASSES

__all__ = ["FAMILIES", "tiny_stock", "write_tiny"]

SIDE = 64
_LIKE_DETR = {"conditional_detr": {}, "dab-detr": {"hidden_size": 32}}
detectors.OPTIONS |= {
    name: (*detectors.OPTIONS["detr"][:2], detectors.ENCODER | own) for name, own in _LIKE_DETR.items()
}


def tiny_stock(family):
    """Its norms look trained, and no two of its queries are alike."""
    stock = detectors.tiny_detector(family, **label_fields(CLASSES))
    with torch.no_grad():
        for norm in batch_norms(stock):
            norm.running_mean.normal_(std=0.1), norm.running_var.uniform_(0.5, 1.5), norm.bias.normal_(std=0.1)
            norm.weight.uniform_(0.5, 1.5)
        for module in stock.modules():
            if isinstance(module, torch.nn.Embedding) and module.embedding_dim > 4:
                module.weight.normal_()
    return stock


def write_tiny(family, folder):
    """A folder as a user would have it, with the family's own processor."""
    tiny_stock(family).save_pretrained(folder)
    fixed = family in ("rt_detr", "rt_detr_v2", "d_fine", "rf_detr", "lw_detr")
    size = {"height": SIDE, "width": SIDE} if fixed else {"shortest_edge": SIDE, "longest_edge": 2 * SIDE}
    getattr(transformers, family_of(family).processor)(size=size).save_pretrained(folder)
    return folder
