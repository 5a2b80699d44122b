"""What users get back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .request import Adapters


@dataclass
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None
    token_bytes: bytes | None = field(default=None, repr=False)
    """Exact, where a token holds only part of a character."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token: itself and the likeliest ones, before penalties and temperature."""
    finish_reason: str | None
    """'stop' or 'length'; 'error' if its evicted adapter cannot be read again; None till then."""
    stop_reason: int | str | None
    """The stop string, stop token or error that ended it; None for the end-of-sequence token."""


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """For each prompt token; None for the first, which nothing predicts."""
    outputs: list[CompletionOutput]
    finished: bool
    lora_request: Adapters
    num_cached_tokens: int


class Delta(NamedTuple):
    """What one answer has gained since its last delta. Only the server uses these."""

    index: int  # type: ignore[assignment]
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]]
    finish_reason: str | None
    stop_reason: int | str | None
    prompt_logprobs: list[tuple[Logprob, dict[int, Logprob]]]
    """In its first delta, if asked for: each prompt token, and its position's entries."""
    num_cached_tokens: int
