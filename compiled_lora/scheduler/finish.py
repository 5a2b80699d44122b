"""Why a sequence has ended."""

import traceback
from typing import Final, NamedTuple

from ..api.outputs import FinishReason
from ..errors import UserError


class Finish(NamedTuple):
    """Why a sequence has ended, in the terms of `CompletionOutput`."""

    reason: FinishReason
    stop_reason: int | str | None = None
    is_user_error: bool = False
    """Whether the error lies in what the request asked for, such as its schema or its adapter."""
    cause: BaseException | None = None
    """The exception, if a fault of ours has raised one."""


ABORTED: Final = Finish("abort")
POOLED: Final = Finish("stop")
REPETITION: Final = Finish("repetition", "repetition_detected")
NOT_FINITE: Final = Finish("error", "the base model's logits have overflowed to NaN or infinity")
"""For a request with adapters, the engine names those instead."""
NOTHING_ALLOWED: Final = Finish(
    "error",
    "no token can be drawn: min_tokens, allowed_token_ids, bad_words or a grammar rules all out",
    is_user_error=True,
)


def failure(activity: str, error: BaseException) -> Finish:
    """The end of a request for which this raised. Only a `UserError`'s text is for users' eyes."""
    if isinstance(error, UserError):
        return Finish("error", str(error), is_user_error=True)
    traceback.clear_frames(error.__traceback__)  # or they would keep a step's tensors alive
    return Finish("error", f"{activity} failed with {type(error).__name__}", cause=error)


def step_failure(error: BaseException) -> Finish:
    """The end of a request whose step raised."""
    return failure("the engine's step", error)
