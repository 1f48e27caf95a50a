"""Randomly initialised stock models: small ones that learn the demo's scenes, and ones of a published size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from hf_daod.models.families.catalog import family_of
from hf_daod.models.parts.class_heads import label_fields

_MAPS = {"out_indices": [2, 3, 4]}
_DECODER = {"d_model": 64, "num_queries": 20, "decoder_layers": 2, "decoder_ffn_dim": 128}
_HYBRID = _DECODER | {
    "encoder_in_channels": [32, 64, 96],
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 64,
    "encoder_attention_heads": 2,
    "decoder_in_channels": [32] * 3,
    "decoder_attention_heads": 4,
    "hidden_expansion": 0.5,
}


def _resnet(stem: int, widths: list[int], depth: int) -> dict[str, Any]:
    sizes = {"embedding_size": stem, "hidden_sizes": widths, "depths": [depth] * 4}
    return {"model_type": "rt_detr_resnet", "layer_type": "basic", **sizes, **_MAPS}


def _hgnet(stem: int, middle: list[int], widths: list[int], blocks: list[int], layers: int) -> dict[str, Any]:
    return _MAPS | {
        "model_type": "hgnet_v2",
        "stem_channels": [3, stem, stem],
        "stage_in_channels": [stem, *widths[:-1]],
        "stage_mid_channels": middle,
        "stage_out_channels": widths,
        "hidden_sizes": widths,
        "stage_num_blocks": blocks,
        "stage_numb_of_layers": [layers] * 4,
        "use_learnable_affine_block": True,
    }


def _vit(**sizes: Any) -> dict[str, Any]:
    return {"model_type": "rf_detr_dinov2", "num_windows": 2, **sizes}


# By family: the config's options, and the input's height and width.
SMALL = {
    "rt_detr_v2": (_HYBRID | {"backbone_config": _resnet(16, [16, 32, 64, 96], 1)}, (96, 128)),
    "d_fine": (
        _HYBRID | {"backbone_config": _hgnet(16, [8, 16, 24, 32], [16, 32, 64, 96], [1] * 4, 2), "depth_mult": 0.34},
        (96, 128),
    ),
    "rf_detr": (
        _DECODER
        | {"decoder_self_attention_heads": 4, "decoder_cross_attention_heads": 4, "group_detr": 1, "c2f_num_blocks": 1}
        | {
            "backbone_config": _vit(
                hidden_size=48, num_hidden_layers=2, num_attention_heads=2, mlp_ratio=2, patch_size=8, image_size=96
            )
            | {"out_indices": [1, 2]}
        },
        (96, 96),
    ),
}

_DENSE = _DECODER | {"encoder_layers": 1, "encoder_ffn_dim": 64, "dropout": 0.0, "auxiliary_loss": True}
_DENSE |= {"backbone_config": _resnet(16, [16, 32, 64, 96], 1) | {"model_type": "resnet", "out_indices": [3]}}
_WINDOWED = {"model_type": "lw_detr_vit", "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_WINDOWED |= {"patch_size": 8, "image_size": 64, "pretrain_image_size": 64, "num_windows": 4, "out_indices": [1, 2]}
SMALL_OF_EACH = SMALL | {
    "rt_detr": SMALL["rt_detr_v2"],
    "lw_detr": (SMALL["rf_detr"][0] | {"backbone_config": _WINDOWED, "projector_scale_factors": [1.0]}, (96, 96)),
    **dict.fromkeys(("deformable_detr", "detr", "conditional_detr"), (_DENSE, (96, 128))),
    "dab-detr": (_DENSE | {"hidden_size": 64}, (96, 128)),
}

_R18 = {"backbone_config": _resnet(64, [64, 128, 256, 512], 2), "encoder_in_channels": [128, 256, 512]}
_R18 |= {"hidden_expansion": 0.5, "decoder_layers": 3}
_R50 = {"backbone_config": {"model_type": "timm_backbone", "backbone": "resnet50", "out_indices": [1, 2, 3, 4]}}
# After DETR R50, Conditional DETR R50, RT-DETR R18, D-FINE S and RF-DETR Nano.
USUAL = {
    "detr": (_R50 | {"auxiliary_loss": True}, (750, 1333)),
    "conditional_detr": (_R50 | {"auxiliary_loss": True}, (750, 1333)),
    "rt_detr": (_R18, (640, 640)),
    "rt_detr_v2": (_R18, (640, 640)),
    "d_fine": (
        {"backbone_config": _hgnet(16, [16, 32, 64, 128], [64, 256, 512, 1024], [1, 1, 2, 1], 3)}
        | {"encoder_in_channels": [256, 512, 1024], "hidden_expansion": 0.5, "depth_mult": 0.34}
        | {"decoder_layers": 3, "decoder_n_points": [3, 6, 3]},
        (640, 640),
    ),
    "rf_detr": (
        {
            "backbone_config": _vit(
                hidden_size=384, num_attention_heads=6, patch_size=16, image_size=384, out_indices=[3, 6, 9, 12]
            )
        }
        | {"decoder_layers": 2, "decoder_n_points": 2},
        (384, 384),
    ),
}


def write_model(family: str, sizes: dict[str, Any], classes: Sequence[str], folder: Path) -> Path:
    """`sizes` is `SMALL` or `USUAL`."""
    options, (height, width) = sizes[family]
    torch.manual_seed(0)
    backbone = transformers.AutoConfig.for_model(**options["backbone_config"])
    config = transformers.AutoConfig.for_model(
        family, **options | {"backbone_config": backbone}, **label_fields(classes)
    )
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(folder)
    getattr(transformers, family_of(family).processor)(size={"height": height, "width": width}).save_pretrained(folder)
    return folder
