"""The ways in which a second opinion's weights can't be had."""

import pytest
import torch
from huggingface_hub.utils import httpx

from hf_daod.models import foundation
from hf_daod.models.foundation import FoundationModel, Unavailable
from tests.runs import write_backbone


def test_weights_that_were_cut_off_are_unavailable(tmp_path):
    weights = write_backbone(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(Unavailable, match="Could not load"):
        FoundationModel(str(tmp_path), (0.5,), torch.device("cpu"))


def test_a_download_that_times_out_without_a_message_is_unavailable(tmp_path, monkeypatch):
    def time_out(*_, **__):
        raise httpx.ReadTimeout("")

    monkeypatch.setattr(foundation.AutoModel, "from_pretrained", time_out)
    with pytest.raises(Unavailable, match="ReadTimeout"):
        FoundationModel(str(write_backbone(tmp_path)), (0.5,), torch.device("cpu"))
