"""Upload a model to the Hub, and nothing else of the machine that it was trained on."""

import json
import logging
import re
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, RepoUrl, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx
from safetensors import SafetensorError, safe_open

from hf_daod.core.errors import UserError

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
SETTINGS = ("config.json", "preprocessor_config.json")
CARD = "README.md"
NEW_CARD = "README.new.md"  # a run leaves it beside an edited card whose weights it has replaced

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that has write access."
_PRIVATE = {
    "a token": r"\bhf_[A-Za-z0-9]{30,}",
    "an embedded image": r"data:image/",
    "a local path": r"\bfile:/|(?<!\w)(?:~/|[A-Z]:(?:\\{1,2}|/)\w+[\\/])",
}
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.<>)\]}-])(/[\w.-]{1,100})/[^\s\"'`]*")
_USUAL_ROOTS = {"/home", "/Users", "/mnt", "/data", "/scratch", "/content", "/kaggle", "/workspace"}


def push(folder: Path, repo: str, public: bool = False) -> str:
    """Upload a model folder, or a run's `model/`, in one commit. Returns the repository's URL."""
    folder = Path(folder)
    files = _publishable(folder / "model" if (folder / "model").is_dir() else folder)
    command = shlex.join(["hf-daod", "push", str(folder.absolute()), repo] + (["--public"] if public else []))
    retry = f"The model is intact. To upload it, run: {command}"
    try:
        url = check_access(repo, public)
    except UserError as error:
        raise UserError(f"{error}\n{retry}") from error
    if CARD not in files and _has_card_and_weights(url.repo_id):
        raise UserError(
            f"{folder} has no {CARD}, and the card in {repo} would stay and describe other weights. "
            f"Write a {CARD} for these weights in their folder, or name a new repository."
        )
    try:
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        HfApi().create_commit(url.repo_id, additions, commit_message="Upload the detector with hf_daod")
    except Exception as error:  # The client's transfer back ends raise anything from OSError to RuntimeError.
        raise UserError(f"The upload to {repo} failed: {error}\n{retry}") from error
    return str(url)


def check_access(repo: str, public: bool) -> RepoUrl:
    """Raise unless a push to `repo` would be accepted. Creates it, empty: the Hub has no other test of that right."""
    if get_token() is None:
        raise UserError(f"Pushing to {repo} needs a Hub token, and there is none. {_LOG_IN}")
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
        api.auth_check(url.repo_id, write=True)
        private = api.model_info(url.repo_id).private
    except HFValidationError as error:
        raise UserError(f"{repo!r} is not a repository's name: write it as OWNER/NAME. {error}") from error
    except (httpx.HTTPError, OSError) as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status == 401:
            raise UserError(f"The Hub refused your token for {repo}. {_LOG_IN}") from error
        if status in (403, 404):
            raise UserError(f"Your token has no write access to {repo}. Check the owner's name. {_LOG_IN}") from error
        raise UserError(f"Could not prepare {repo} on the Hub: {error}\nCheck the connection and retry.") from error
    if not private and not public:
        raise UserError(f"{repo} exists and is public. Add --public to publish the model there, or name a new one.")
    if private and public:
        logger.warning("%s is private and stays so. Its settings page can make it public: %s/settings", repo, url)
    return url


def _has_card_and_weights(repo: str) -> bool:
    try:
        names = {file.rfilename for file in HfApi().model_info(repo).siblings or ()}
    except (httpx.HTTPError, OSError) as error:
        raise UserError(f"Could not list {repo} on the Hub: {error}\nCheck the connection and retry.") from error
    return CARD in names and any(name.endswith((".safetensors", ".bin")) for name in names)


def _publishable(folder: Path) -> dict[str, bytes | Path]:
    """The files to upload by name, each checked for what must stay on this machine."""
    if missing := [name for name in (*SETTINGS, WEIGHTS) if not (folder / name).is_file()]:
        raise UserError(f"{folder} lacks {', '.join(missing)}. Give a model folder, or a finished run's output folder.")
    if (folder / CARD).exists() and (folder / NEW_CARD).exists():
        raise UserError(
            f"{folder / CARD} was edited before the weights were replaced, and describes other weights. "
            f"Bring it up to date from {NEW_CARD}, delete that file, and push again."
        )
    texts = {}
    try:
        for name in SETTINGS:
            settings = json.loads((folder / name).read_bytes(), object_hook=_without_origin)
            texts[name] = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
        if (folder / (name := CARD)).is_file():
            texts[name] = (folder / name).read_text(encoding="utf-8")
        with safe_open(folder / (name := WEIGHTS), "numpy") as weights:
            notes = json.dumps(weights.metadata())
    except (ValueError, SafetensorError) as error:
        raise UserError(f"{folder / name} is damaged ({error}). Save the model again.") from error
    for name, text in {**texts, WEIGHTS: notes}.items():
        if found := _private_matter(text):
            raise UserError(f"{folder / name} holds {found}, so nothing was uploaded. Remove it and push again.")
    return {WEIGHTS: folder / WEIGHTS, **{name: text.encode() for name, text in texts.items()}}


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers notes the folder that a config was loaded from, in nested configs too."""
    return {key: value for key, value in settings.items() if key not in ("_name_or_path", "name_or_path")}


def _private_matter(text: str) -> str | None:
    if (token := get_token()) and token in text:
        return "a token"
    for what, pattern in _PRIVATE.items():
        if re.search(pattern, text):
            return what
    # The root tells a real path from a placeholder (/path/to/images) or an Open Images class (/m/01g317).
    for path in _ABSOLUTE_PATH.finditer(text):
        if path[1] in _USUAL_ROOTS or Path(path[1]).is_dir():
            return f"a local path ({path[0]})"
    return None
