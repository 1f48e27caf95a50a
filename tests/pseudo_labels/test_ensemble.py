"""The fixed voters, as training meets them."""

import torch
from transformers import ViTConfig, ViTImageProcessor, ViTModel

from hf_daod.inference.tta import Augmentation
from hf_daod.models.preprocessing import Preprocessing
from hf_daod.pseudo_labels.ensemble import Ensemble
from hf_daod.pseudo_labels.token_head import TokenHead
from tests import reference


def test_loading_a_backbone_that_lacks_some_weights_leaves_dropouts_generator_alone(tmp_path):
    config = ViTConfig(hidden_size=32, num_hidden_layers=4, num_attention_heads=2, intermediate_size=32, image_size=32)
    ViTModel(config, add_pooling_layer=False).save_pretrained(tmp_path)
    ViTImageProcessor().save_pretrained(tmp_path)
    heads = [TokenHead(32, 3, range(3)).eval()]
    ensemble = Ensemble(reference.detector(), Preprocessing(), [Augmentation()], str(tmp_path), heads, (4, 4))
    before = torch.get_rng_state()
    ensemble.detect([torch.zeros(3, 64, 64, dtype=torch.uint8)])
    assert torch.equal(torch.get_rng_state(), before)
