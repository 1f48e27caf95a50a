import json
import math
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

from hf_daod.core.errors import UserError
from hf_daod.reporting.upload import check_access, push
from tests.loopback_hub import READ_TOKEN, WRITE_TOKEN, LoopbackHub

DETECTOR = Path(__file__).parents[1] / "fixtures/reference/detector"
REPO = "tester/detector"
UPLOADED = {"config.json", "model.safetensors", "preprocessor_config.json", "README.md"}


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    with LoopbackHub() as hub, hub.in_process():
        yield hub
    assert not hub.strays


@pytest.fixture
def run(tmp_path):
    run = tmp_path / "my run's output"
    shutil.copytree(DETECTOR, run / "model")
    (run / "model/README.md").write_text(
        "---\nlicense: apache-2.0\n---\nFinds /m/01g317 in `/path/to/images`, at dawn/dusk. <b>x</b>/2\n"
        "See https://example.org/data/x and hf://datasets/org/name.\n"
    )
    return run


def test_a_new_repository_is_private_and_gets_the_allowed_files_in_one_commit(hub, run):
    for stray in ("model/sample.jpg", "model/optimizer.safetensors", "report.html"):
        (run / stray).write_bytes(b"private pixels")
    assert push(run, REPO) == f"{hub.url}/{REPO}"
    repo = hub.repos["models", REPO]
    assert repo.private
    assert [set(files) for files in repo.commits.values()] == [set(), UPLOADED]
    assert not any(b"private pixels" in request.body for request in hub.requests)


def test_the_pushed_model_loads_by_its_id(hub, run):
    import torch
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    push(run / "model", "detector")
    pushed, local = (AutoModelForObjectDetection.from_pretrained(name) for name in (REPO, DETECTOR))
    torch.testing.assert_close(pushed.state_dict(), local.state_dict(), rtol=0, atol=0)
    assert pushed.config.id2label == local.config.id2label
    assert AutoImageProcessor.from_pretrained(REPO).size["shortest_edge"] == 96


def test_public_is_a_choice(hub, run):
    check_access(REPO, public=True)
    push(run, REPO, public=True)
    assert not hub.repos["models", REPO].private


def test_an_existing_public_repository_needs_the_flag(hub, run):
    hub.publish(REPO, {}, kind="models")
    for attempt in (lambda: check_access(REPO, False), lambda: push(run, REPO)):
        with pytest.raises(UserError, match=f"{REPO} exists and is public.*--public"):
            attempt()
    assert not hub.repos["models", REPO].files
    push(run, REPO, public=True)
    assert set(hub.repos["models", REPO].files) == UPLOADED


def test_an_existing_private_repository_stays_private(hub, run, caplog):
    hub.publish(REPO, {}, kind="models", private=True)
    push(run, REPO, public=True)
    assert hub.repos["models", REPO].private
    assert "stays so" in caplog.text


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "repo", "cause"),
    [
        (None, REPO, "there is none"),
        ("hf_expired", REPO, "refused your token"),
        (READ_TOKEN, REPO, "no write access"),
        (WRITE_TOKEN, "another/detector", "no write access"),
    ],
)
def test_missing_rights_are_named_with_the_remedy(hub, token, repo, cause, exists):
    if exists:
        hub.publish(repo, {}, kind="models", private=True)
    with hub.in_process(token), pytest.raises(UserError, match=cause) as error:
        check_access(repo, public=False)
    assert repo in str(error.value)
    assert "hf auth login" in str(error.value)
    assert not token or token not in str(error.value)


@pytest.mark.parametrize("name", ["a/b/c", "tester/with space", ""])
def test_a_bad_name_is_refused(hub, name):
    with pytest.raises(UserError, match="OWNER/NAME"):
        check_access(name, public=False)


@pytest.mark.parametrize(
    ("kind", "path", "public"), [("drop", "/lfs/", False), ("503", "/commit/", True), ("drop", "/create", False)]
)
def test_an_interrupted_upload_loses_nothing_and_its_retry_command_works(hub, run, kind, path, public):
    before = {file: file.read_bytes() for file in (run / "model").iterdir()}
    hub.fail(kind, times=math.inf, path=path)
    with pytest.raises(UserError) as error:
        push(run, REPO, public)
    assert not any(repo.files for repo in hub.repos.values())
    assert before == {file: file.read_bytes() for file in (run / "model").iterdir()}

    hub.heal()
    program, command, folder, repo, *flags = shlex.split(str(error.value).rpartition("run: ")[2])
    assert (program, command, flags) == ("hf-daod", "push", ["--public"] if public else [])
    push(Path(folder), repo, public)
    assert hub.repos["models", REPO].files["model.safetensors"] == before[run / "model/model.safetensors"]


def test_the_folder_a_config_came_from_is_left_out(hub, run):
    config = json.loads((run / "model/config.json").read_text())
    config["_name_or_path"] = config["backbone_config"]["_name_or_path"] = "runs/secret-client/model"
    (run / "model/config.json").write_text(json.dumps(config))
    push(run, REPO)
    assert b"secret-client" not in hub.repos["models", REPO].files["config.json"]
    assert "secret-client" in (run / "model/config.json").read_text()


@pytest.mark.parametrize("name", sorted(UPLOADED))
@pytest.mark.parametrize(
    "secret", ["{run}", "/home/ada/scans", "~/scans", "D:\\scans\\a", WRITE_TOKEN, "hf_" + "a" * 34, "data:image/png;"]
)
def test_private_matter_stops_the_upload_before_any_request(hub, run, name, secret):
    file, note = run / "model" / name, {"note": f"from {secret.format(run=run)}"}
    if name == "model.safetensors":
        save_file(load_file(DETECTOR / name), file, metadata=note)
    else:
        file.write_text(json.dumps(note))
    with pytest.raises(UserError, match=f"{name} holds"):
        push(run, REPO)
    assert not hub.requests


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(hub, run, name):
    file = run / "model" / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        push(run, REPO)
    file.unlink()
    with pytest.raises(UserError, match=f"lacks {name}"):
        push(run, REPO)


def test_weights_without_a_card_do_not_go_beside_the_card_of_others(hub, run):
    last = shutil.copytree(DETECTOR, run / "stages/last")
    hub.publish(REPO, {"README.md": b"A detector will come."}, kind="models", private=True)
    push(last, REPO)
    push(run, REPO)
    commits = len(hub.repos["models", REPO].commits)
    with pytest.raises(UserError, match=r"has no README\.md.*describe other weights"):
        push(last, REPO)
    assert len(hub.repos["models", REPO].commits) == commits
