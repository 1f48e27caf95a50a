"""One commit of a dataset on the Hub, through the cache and through requests that outlast a bad few minutes."""

import logging
import os
import re
import time
from functools import partial
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers

from hf_daod.core.errors import UserError
from hf_daod.data.images.decoding import is_visible
from hf_daod.data.streams.storage.downloads import DownloadCache
from hf_daod.data.streams.storage.stores import Store

logger = logging.getLogger(__name__)

RETRY_VARIABLE = "HF_DAOD_RETRY_SECONDS"
# All waits of one request. With its 13 time-outs of 10 s, a request ends within 10 minutes.
RETRY_SECONDS = 420
_WAIT_SHARES = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60, 60)
_REQUEST_BYTES = 16 << 20  # the most that a dropped connection can cost
_LOG_IN = "log in with `hf auth login` or HF_TOKEN"


class HubStore(Store):
    def __init__(self, address: str, revision: str | None) -> None:
        self.name, self.location = address.removeprefix("hf://datasets/").rstrip("/"), address
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", self.name):
            raise UserError(
                f"{address} is not a dataset's address. Write hf://datasets/ORG/NAME; "
                "`revision`, `subset` and `split` choose a part of it."
            )
        self._cache, api = DownloadCache(), f"{constants.ENDPOINT}/api/datasets/{self.name}"
        info = _fetch(f"{api}/revision/{quote(revision or 'main', safe='')}?expand=sha&expand=gated", self.name).json()
        self.commit = info["sha"]
        if info["gated"]:  # Anyone may list a gated repository, and the cache would serve it without asking.
            _fetch(f"{api}/auth-check", self.name)
        sizes: dict[str, int] = {}
        page = f"{api}/tree/{self.commit}?recursive=true"
        while page:
            response = _fetch(page, self.name)
            sizes |= {entry["path"]: entry["size"] for entry in response.json() if entry["type"] == "file"}
            page = response.links.get("next", {}).get("url")
        self.sizes = {path: sizes[path] for path in sorted(sizes) if is_visible(path)}

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        url = f"{constants.ENDPOINT}/datasets/{self.name}/resolve/{self.commit}/{quote(path)}"  # so it never changes
        stop = self.sizes[path] if stop is None else min(stop, self.sizes[path])
        spans = ((first, min(first + _REQUEST_BYTES, stop)) for first in range(start, stop, _REQUEST_BYTES))
        return b"".join(self._cache.get(f"{url} {span}", partial(self._request, url, *span)) for span in spans)

    def _request(self, url: str, start: int, stop: int) -> bytes:
        content = _fetch(url, self.name, {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}).content
        if len(content) != stop - start:
            raise UserError(
                f"{url} sent {len(content)} bytes when asked for {stop - start}. "
                "Streaming needs a server, and any proxy before it, to honour Range requests."
            )
        return content


def _fetch(url: str, repo: str, headers: dict[str, str] | None = None) -> Any:
    """GET `url`, which belongs to the dataset `repo`, and return the whole response.

    The libraries' back-off gives up after 23 s of 503s, and waits for as long as a server says.
    """
    patience = left = float(os.environ.get(RETRY_VARIABLE, RETRY_SECONDS))
    shares = iter(_WAIT_SHARES)
    while True:
        try:
            response = get_session().get(
                url, headers=build_hf_headers(headers=headers), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            )
            hf_raise_for_status(response)
            return response
        except errors.OfflineModeIsEnabled as error:
            raise UserError(f"{repo} can't be streamed while HF_HUB_OFFLINE is set. Unset it.") from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (408, 429) and status < 500:
                raise UserError(_refusal(error, repo)) from error
            cause, demanded = f"status {status}", _demanded_wait(error.response.headers)
        except httpx.RequestError as error:
            cause, demanded = f"{type(error).__name__}: {error}", 0
        share = next(shares, None)
        if share is None or left <= 0:
            remedy = f"The Hub allows more requests if you {_LOG_IN}" if cause == "status 429" else "Check the network"
            raise UserError(
                f"Reading {repo} from the Hub kept failing ({cause}). {remedy}, then run the same command again."
            )
        wait = min(max(patience * share / sum(_WAIT_SHARES), demanded), left)
        logger.warning("Reading %s failed (%s); trying again in %.0f s", repo, cause, wait)
        time.sleep(wait)
        left -= wait


def _demanded_wait(headers: Any) -> int:
    """Seconds."""
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    return int(seconds) if (seconds := headers.get("Retry-After", "")).isdigit() else 0


def _refusal(error: errors.HfHubHTTPError, repo: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Ask for access at {constants.ENDPOINT}/datasets/{repo}, and {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision ({error.response.url}). Set `revision` to a branch, tag or commit of it."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"The Hub has no dataset {repo} that you may read. Check the name; if it is private, {_LOG_IN}."
    if error.response.status_code in (401, 403):
        return f"The Hub refused your token for {repo}. Make one that may read it, and {_LOG_IN}."
    return f"The Hub could not serve {repo}: {error}"
