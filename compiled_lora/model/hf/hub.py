"""Says why the Hub gave nothing. Its client reports most causes as a miss in the local cache."""

import socket
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from huggingface_hub import constants, errors

_NO_ANSWER = (errors.LocalEntryNotFoundError, ConnectionError, TimeoutError, socket.gaierror)


class HubFailure(NamedTuple):
    """Why a download has failed."""

    cause: str
    """With what to do."""
    status: int | None = None
    """Of the Hub's answer, if it gave one."""

    @property
    def is_transient(self) -> bool:
        status = self.status or 0
        return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def hub_failure(error: BaseException) -> HubFailure | None:
    """What an error of the Hub's client means. None if the Hub just has no such name."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            refusal = _refusal(cause)
            return HubFailure(refusal, cause.response.status_code) if refusal else None
    if not any(isinstance(cause, _NO_ANSWER) for cause in causes):
        return None
    if constants.HF_HUB_OFFLINE or isinstance(causes[-1], errors.OfflineModeIsEnabled):
        return HubFailure(
            "the Hub is not asked, since HF_HUB_OFFLINE is set, and its cache lacks the files"
        )
    return HubFailure(f"the Hub cannot be reached, and its cache lacks the files ({causes[-1]!r})")


def _refusal(error: errors.HfHubHTTPError) -> str | None:
    status = error.response.status_code
    match error:
        case errors.GatedRepoError():
            return "the repository is gated: accept its terms on the Hub, and set HF_TOKEN"
        case errors.DisabledRepoError():
            return "the Hub has disabled the repository"
        case errors.RevisionNotFoundError():
            return "the repository on the Hub has no such revision"
        case errors.RepositoryNotFoundError() | errors.RemoteEntryNotFoundError():
            return None
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"the Hub denies access (HTTP {status}): check HF_TOKEN and its permissions"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"the Hub's rate limit is reached (HTTP {status}): try later, or set HF_TOKEN"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"the Hub is unavailable (HTTP {status}): try later"
    return None if status == HTTPStatus.NOT_FOUND else f"the Hub answered with HTTP {status}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
