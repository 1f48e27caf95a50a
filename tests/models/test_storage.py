import json
import shutil

import pytest
import torch
from huggingface_hub import HfApi

from hf_daod.models.storage import load_model
from tests.reference import DETECTOR


def test_a_model_saved_by_transformers_4_loads_without_the_hub(tmp_path, monkeypatch):
    folder = shutil.copytree(DETECTOR, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text()) | {
        "transformers_version": "4.46.3",
        "backbone": "test_resnet",
        "backbone_config": None,
        "backbone_kwargs": {"in_chans": 3, "out_indices": [2, 3, 4]},
        "use_timm_backbone": True,
        "use_pretrained_backbone": True,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(HfApi, "repo_exists", lambda *_, **__: pytest.fail("The Hub was asked."))
    old, new = (load_model(location)[0] for location in (folder, DETECTOR))
    pixels = torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        assert torch.equal(old(pixels).logits, new(pixels).logits)
