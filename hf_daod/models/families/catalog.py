"""The families that can be trained. Each is imported on first use, since transformers' models take a while."""

from importlib import import_module
from typing import Any

from hf_daod.models.detector import Detector, Execution

# By transformers' model type: the module here, and the class.
FAMILIES = {
    "deformable_detr": ("deformable_detr", "DeformableDetr"),
    "detr": ("detr", "Detr"),
    "conditional_detr": ("detr", "ConditionalDetr"),
    "dab-detr": ("detr", "DabDetr"),
    "rt_detr": ("rt_detr", "RtDetr"),
    "rt_detr_v2": ("rt_detr", "RtDetrV2"),
    "d_fine": ("rt_detr", "DFine"),
    "rf_detr": ("rf_detr", "RfDetr"),
    "lw_detr": ("rf_detr", "LwDetr"),
}


def family_of(model_type: str) -> type[Detector]:
    module, name = FAMILIES[model_type]
    return getattr(import_module(f"{__package__}.{module}"), name)


def as_detector(
    stock: Any, dropout: float = 0.0, from_scratch: bool = False, execution: Execution = Execution()
) -> Detector:
    """The stock model becomes the detector's own, which changes how it runs and which of its weights train."""
    return family_of(stock.config.model_type)(stock, dropout, from_scratch, execution)
