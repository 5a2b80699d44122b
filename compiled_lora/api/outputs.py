"""What users get back."""

from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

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
"""By token id: the token at a position and the likeliest ones, as `logprobs_mode` scores them."""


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


@dataclass
class PoolingOutput:
    """What is made of a prompt's hidden states. Its numbers are empty unless it has ended well."""

    finish_reason: FinishReason | None = None
    """It is "stop", unless it is "abort" or "error"."""
    stop_reason: int | str | None = None
    """The error."""


@dataclass
class ClassificationOutput(PoolingOutput):
    """What an adapter's head makes of a prompt. Each list has an entry for each label."""

    logits: list[float] = field(default_factory=list)
    probs: list[float] = field(default_factory=list)
    """The logits' softmax, or their sigmoid if there is one label."""
    label: str | None = None
    """The likeliest one's name."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class EmbeddingOutput(PoolingOutput):
    """A prompt's embedding."""

    embedding: list[float] = field(default_factory=list)

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


_O = TypeVar("_O", bound=PoolingOutput, covariant=True)


@dataclass
class PoolingRequestOutput(Generic[_O]):
    """A request's prompt, and what has been made of it."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: _O
    finished: bool
    lora_request: LoRAChoice
    num_cached_tokens: int


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `classify` gives for a prompt."""


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `embed` gives for a prompt."""


AnyRequestOutput: TypeAlias = RequestOutput | ClassificationRequestOutput | EmbeddingRequestOutput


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
    pooled: PoolingOutput | None = None
    """In the one delta of a request to classify or embed."""
