"""What users get back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from .lora_request import LoRAChoice

FinishReason: TypeAlias = Literal["stop", "length", "repetition", "abort", "error"]


@dataclass
class Logprob:
    """How likely the model found one token at one position."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None
    token_bytes: bytes | None = field(default=None, repr=False)
    """Exact, where a token holds only part of a character."""


PositionLogprobs: TypeAlias = dict[int, Logprob]
"""By token id: the token at a position and the likeliest ones, before penalties and temperature."""


@dataclass
class CompletionOutput:
    """One of a request's `n` answers, whole so far."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: FinishReason | None
    """None until it has ended."""
    stop_reason: int | str | None
    """The stop string, stop token or error that ended it; None for the end-of-sequence token."""


@dataclass
class RequestOutput:
    """A request's prompt and its answers, whole so far."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    """For each prompt token; None for the first, which nothing predicts."""
    outputs: list[CompletionOutput]
    finished: bool
    lora_request: LoRAChoice
    num_cached_tokens: int


class ScoredToken(NamedTuple):
    """A token's own entry, and all of its position's."""

    own: Logprob
    position: PositionLogprobs
    text_offset: int
    """Where its first character starts, in the text of its prompt or of its answer."""
    token_id: int


class CompletionDelta(NamedTuple):
    """What one answer has gained since its last delta. The server streams these."""

    answer_index: int
    text: str
    token_ids: list[int]
    logprobs: list[ScoredToken]
    """For each of `token_ids`, if they were asked for."""
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    is_user_error: bool
    """Whether it has ended with an error that lies in what the request asked for."""
    prompt_logprobs: list[ScoredToken]
    """Only in an answer's first delta, and only if they were asked for."""
    num_cached_tokens: int
