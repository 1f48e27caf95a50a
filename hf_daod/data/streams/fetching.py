"""Requests to the Hub that outlast a bad few minutes, and end in a message when they can't."""

import logging
import os
import time
from typing import Any

from huggingface_hub import constants, get_session
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers

from hf_daod.core.errors import UserError

logger = logging.getLogger(__name__)

RETRY_VARIABLE = "HF_DAOD_RETRY_SECONDS"
# All waits of one request. With its 13 time-outs of 10 s, a request ends within 10 minutes.
RETRY_SECONDS = 420
_WAIT_SHARES = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60, 60)

_LOG_IN = "log in with `hf auth login` or HF_TOKEN"


def fetch(url: str, repo: str, headers: dict[str, str] | None = None) -> Any:
    """GET `url`, which belongs to the dataset `repo`, and return the whole response.

    The client's own back-off gives up after 23 s of 503s, and has no limit on 429s.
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
        except OfflineModeIsEnabled as error:
            raise UserError(f"{repo} can't be streamed while HF_HUB_OFFLINE is set. Unset it.") from error
        except HfHubHTTPError as error:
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


def _refusal(error: HfHubHTTPError, repo: str) -> str:
    if isinstance(error, GatedRepoError):
        return f"{repo} is gated. Ask for access at {constants.ENDPOINT}/datasets/{repo}, and {_LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"{repo} has no such revision ({error.response.url}). Set `revision` to a branch, tag or commit of it."
    if isinstance(error, RepositoryNotFoundError):
        return f"The Hub has no dataset {repo} that you may read. Check the name; if it is private, {_LOG_IN}."
    if error.response.status_code in (401, 403):
        return f"The Hub refused your token for {repo}. Make one that may read it, and {_LOG_IN}."
    return f"The Hub could not serve {repo}: {error}"
