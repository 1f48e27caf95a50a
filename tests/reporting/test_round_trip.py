"""From a run to the Hub and back, with the real client."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import ModelCard
from PIL import Image

import hf_daod
from hf_daod import UserError
from tests import reference
from tests.loopback_hub import READ_TOKEN, USER, WRITE_TOKEN, LoopbackHub
from tests.miniatures import write_images
from tests.runs import adapt

REPO = f"{USER}/adapted"
# Follows the card's snippet, which has made `detector`.
STOCK_USE = f"""
import json, sys
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

image = Image.open("image.jpg")
processor, model = AutoImageProcessor.from_pretrained("{REPO}"), AutoModelForObjectDetection.from_pretrained("{REPO}")
output = model(**processor(image, return_tensors="pt"))
(found,) = processor.post_process_object_detection(output, 0.3, [image.size[::-1]])
assert not any(name.startswith("hf_daod") for name in sys.modules)
print(json.dumps([{{name: values.tolist() for name, values in found.items()}}, detector(image, threshold=0.3)]))
"""


def test_a_pushed_model_runs_without_hf_daod_and_adapts_again(tmp_path):
    target = write_images(tmp_path / "private_images")
    image = Image.fromarray(reference.inputs()["source.images"][0, 0].permute(1, 2, 0).numpy())
    image.resize((201, 149)).save(tmp_path / "image.jpg", quality=95)
    with LoopbackHub() as hub, hub.in_process():
        adapt("dru", tmp_path / "first", target=target, push_to_hub=REPO)
        repo = hub.repos["models", REPO]
        assert repo.private
        assert set(repo.files) == {"README.md", "config.json", "preprocessor_config.json", "model.safetensors"}
        for secret in (str(tmp_path), str(reference.DETECTOR), WRITE_TOKEN):
            assert not any(secret.encode() in content for content in repo.files.values())

        snippet = re.search(r"```python\n(.*?)```", repo.files["README.md"].decode(), re.DOTALL)[1]
        command = [sys.executable, "-c", snippet.replace("ORG/NAME", REPO) + STOCK_USE]
        process = subprocess.run(command, cwd=tmp_path, env=hub.env, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        *printed, last = process.stdout.splitlines()
        stock, piped = json.loads(last)
        (ours,) = hf_daod.predict(tmp_path / "first", tmp_path / "image.jpg")
        assert len(ours.names) == len(printed) > 0
        assert stock["labels"] == ours.labels.tolist() and tuple(each["label"] for each in piped) == ours.names
        for scores in (stock["scores"], [each["score"] for each in piped]):
            np.testing.assert_allclose(scores, ours.scores, rtol=0, atol=1e-4)
        np.testing.assert_allclose(np.clip(stock["boxes"], 0, (201, 149) * 2), ours.boxes, rtol=0, atol=0.01)

        summary = adapt("mean_teacher", tmp_path / "second", model=REPO, target=target, steps=1)
        assert summary["base_model"] == {"name": REPO, "kind": "hub"}
        assert ModelCard.load(tmp_path / "second" / "model" / "README.md").data.base_model == REPO
        assert not hub.strays


@pytest.mark.parametrize(("token", "message"), [("hf_expired", "refused your token"), (READ_TOKEN, "no write access")])
def test_a_refused_token_stops_the_run_before_any_output(tmp_path, token, message):
    with LoopbackHub() as hub, hub.in_process(token), pytest.raises(UserError, match=message):
        adapt("dru", tmp_path / "run", target=write_images(tmp_path / "images"), push_to_hub=REPO)
    assert not (tmp_path / "run").exists() and not hub.repos
