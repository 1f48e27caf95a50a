"""Tiny random transformers detectors.

All but RF-DETR have heads of 8 channels and 3 levels of at most 2 points, so that they share one Numba kernel.
"""

import torch
import transformers

FAMILIES = ("deformable_detr", "rt_detr", "rt_detr_v2", "d_fine", "deimv2", "lw_detr", "rf_detr")

STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
RESNET = {"embedding_size": 8, **STAGES}
HGNET = {
    "stem_channels": [3, 8, 8],
    **{f"stage_{place}_channels": [8] * 4 for place in ("in", "mid", "out")},
    "stage_num_blocks": [1] * 4,
    "stage_numb_of_layers": [1] * 4,
    **STAGES,
}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64, "out_indices": [1]}

DECODER = {"d_model": 32, "num_queries": 6, "decoder_layers": 2, "decoder_ffn_dim": 16, "decoder_n_points": 2}
ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 16, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
HYBRID = {**ENCODER, "encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
UNEVEN = {**HYBRID, "decoder_n_points": [1, 2, 1], "decoder_offset_scale": 0.7}
GROUPED = {"decoder_self_attention_heads": 4, "decoder_cross_attention_heads": 4, "group_detr": 2}

# The backbone's config class, its options, and the detector's.
OPTIONS = {
    "detr": ("ResNetConfig", RESNET, ENCODER),
    "deformable_detr": ("ResNetConfig", RESNET, {**ENCODER, "num_feature_levels": 3, "encoder_n_points": 2}),
    "rt_detr": ("RTDetrResNetConfig", RESNET, HYBRID),
    "rt_detr_v2": ("RTDetrResNetConfig", RESNET, {**HYBRID, "decoder_offset_scale": 0.7}),
    "d_fine": ("HGNetV2Config", HGNET, UNEVEN),
    "deimv2": ("HGNetV2Config", HGNET, UNEVEN),
    "lw_detr": ("LwDetrViTConfig", {**VIT, "num_windows": 4}, {**GROUPED, "projector_scale_factors": [2.0, 1.0, 0.5]}),
    "rf_detr": ("RfDetrDinov2Config", {**VIT, "patch_size": 16, "num_windows": 2}, GROUPED),
}


def tiny_detector(family, **changes):
    """In evaluation mode. With stock's initial weights a block ignores its queries, and the features vanish."""
    torch.manual_seed(0)
    backbone, backbone_options, options = OPTIONS[family]
    backbone_config = getattr(transformers, backbone)(**backbone_options)
    config = transformers.AutoConfig.for_model(family, backbone_config=backbone_config, **DECODER | options | changes)
    model = transformers.AutoModelForObjectDetection.from_config(config, attn_implementation="eager")
    for module in model.modules():
        if isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)):
            torch.nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
    return model.eval()
