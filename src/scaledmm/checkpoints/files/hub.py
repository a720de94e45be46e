"""Fetching a checkpoint's files from the Hugging Face hub, into the hub client's own cache."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tenacity
from huggingface_hub import errors, snapshot_download

from scaledmm.core.progress import DownloadBar
from scaledmm.errors import InputError

_PASSING_STATUSES = (500, 502, 503, 504)
_NESTED = "*/*.json"  # the client's * matches a slash too
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def fetch(hub_id: str, revision: str | None, patterns: Sequence[str], needed: Sequence[str] = ()) -> Path:
    """The folder of one commit, which is named by its hash, with the files that match a pattern.

    When the hub cannot be reached, it is enough that the cache holds those that are `needed`.
    """
    try:
        ignored = _NESTED if "*.json" in patterns else None
        wanted = {"revision": revision, "allow_patterns": list(patterns), "ignore_patterns": ignored}
        return Path(_download(hub_id, **wanted, tqdm_class=DownloadBar))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if isinstance(error, errors.LocalEntryNotFoundError) and needed:
            return fetch(hub_id, revision, needed)
        raise InputError(_explained(error, hub_id, revision)) from error


def _may_pass(error: BaseException | None) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in _PASSING_STATUSES
    return error is not None and _may_pass(error.__cause__)


# The client repeats only some of its requests, so a whole download is tried again. It keeps what it has.
_download: Any = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=tenacity.wait_exponential(),
    stop=tenacity.stop_after_attempt(5),
    reraise=True,
)(snapshot_download)


def _explained(error: Exception, hub_id: str, revision: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{hub_id} is gated: ask for access on its page on the hub, and then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{hub_id} is not a folder, and the hub has no such repository; "
            f"check the name or, if it is private, {_LOG_IN}"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{hub_id} has no revision {revision or 'main'!r}; name one of its branches, tags or commits"
    reason = " ".join(str(error).split())
    return f"{hub_id} is not a folder, and could not be fetched from the hub: {reason}"
