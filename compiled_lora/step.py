"""One step, as plain data: the `Plan` that the scheduler makes and the `Result` that comes back."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

from .request import SamplingParams

MOST_PADDING: Final = 256
"""A step that would need as many rows of padding runs at its own size."""

_VERIFIED_ROWS = 512
"""Beyond this many rows a step is bound by arithmetic, and their logits would take gigabytes."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter. Two with the same contents are one object, so identity is equality."""

    key: bytes
    """Hash of the contents."""
    size: int
    """Elements that it takes in the device pool, on each rank."""
    tiles: int
    """Rank tiles of its highest-ranked linear."""
    layout: Any
    """Where its parts lie, which only the device pool looks into."""
    vocab_size: int | None = None
    """Set if it changes the embedding, or has head rows or a vocabulary size of its own."""
    invocation: tuple[int, ...] = ()
    """If any, it applies only from the last place where a prompt has these tokens."""
    solitary: str | None = None
    """Its kind, if that kind cannot be mixed with others."""
    replaced: frozenset[str] = frozenset()
    """The model's parameters for which it has whole values of its own."""
    adapted: frozenset[str] = frozenset()
    """Those to which it adds LoRA."""


Mix: TypeAlias = tuple[tuple[Adapter, float], ...]
"""The adapters of one request with their scales; empty for the base model."""


class Placement(NamedTuple):
    adapter: Adapter
    start: int
    """Where it lies in the device pool, in elements."""


class Upload(NamedTuple):
    adapter: Adapter
    start: int
    values: Any


class Edit(NamedTuple):
    """Rows, and their samples, whose adapters change the vocabulary."""

    adapters: Sequence[tuple[Placement, float]]
    rows: slice
    samples: slice


class Span(NamedTuple):
    """Consecutive tokens of one request. A step's rows are its spans' tokens, end to end."""

    tokens: Sequence[int]
    """A negative id -1 - i stands for the previous step's sample i, which only the device has."""
    position: int
    pages: Sequence[int]
    tiles: tuple[int, int]
    """The range of the step's rank tiles that these rows use."""
    adapted_from: int = 0
    """Rows at earlier positions use none."""


class Grammar(Protocol):
    """Limits which tokens may follow those of one answer so far."""

    def allowed(self, drafts: Sequence[int] = ()) -> list[bytes]:
        """Masks for the next token, and for the one after each draft until one is not allowed.

        A mask has a bit for each token, lowest first.
        """

    def accept(self, token: int) -> str | None:
        """Returns the reason, if the answer cannot go on."""


class Context(NamedTuple):
    """What a proposer is told of one answer."""

    tokens: "array[int]"
    pages: Sequence[int]
    """They have room for the drafts too."""
    cached: int
    """Positions that the proposer's own cache holds."""
    wanted: int
    """Most tokens to draft."""


class Draft(NamedTuple):
    tokens: Sequence[int]
    cached: int
    """Positions that the proposer need not run again, if every draft is right."""


class Proposer(Protocol):
    """Guesses the next tokens. A wrong guess costs time, and changes no answer."""

    longest: int
    """Most tokens in a context and its drafts."""

    def propose(self, contexts: Sequence[Context]) -> list[Draft]: ...


class Sample(NamedTuple):
    """A row from which a token is drawn. A request has one, and one more for each draft."""

    row: int
    params: SamplingParams = SamplingParams(temperature=0)
    uniform: float = 0.0
    """The random number, in [0, 1), that decides the draw."""
    banned: Sequence[int] = ()
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    """The tokens so far, coded as in `Span`. Like `prompt`, given only for penalties."""
    allowed: bytes = b""
    """From a `Grammar`, if there is one."""


class Score(NamedTuple):
    """Consecutive rows whose next tokens are known, and whose log-probabilities are wanted."""

    row: int
    targets: Sequence[int]
    top: int


@dataclass(frozen=True)
class Plan:
    spans: Sequence[Span]
    samples: Sequence[Sample] = ()
    scores: Sequence[Score] = ()
    adapters: Sequence[Placement] = ()
    """The step's rank tiles are these adapters' tiles, end to end."""
    scales: Sequence[float] = ()
    """One for each of `adapters`."""
    uploads: Sequence[Upload] = ()
    """Adapters to copy into the pool, for this step or a later one."""
    edits: Sequence[Edit] = ()


class TokenLogprobs(NamedTuple):
    """One token's log-probability and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True)
class Result:
    tokens: Sequence[int]
    """One for each of the plan's samples."""
    logprobs: Sequence[TokenLogprobs] = ()
    """One for each sample, if any of them asked."""
    scores: Sequence[Sequence[TokenLogprobs]] = ()


class Pending(Protocol):
    """A step that may still be running."""

    def result(self) -> Result: ...


@dataclass(frozen=True)
class Limits:
    """What no plan may exceed."""

    step_tokens: int
    step_sequences: int
    step_tiles: int
    step_adapters: int | None
    sequence_tokens: int
    sequence_tiles: int
    page_size: int
    pages: int
    """Pages that requests may hold. They are numbered from 1; page 0 takes padding's writes."""
    pool_size: int
    sequence_drafts: int = 0
    padded_sizes: Sequence[int] = ()
    """Rising. A step with a prompt costs as much as the next of these that holds its rows."""

    @property
    def step_samples(self) -> int:
        wanted = self.step_sequences * (self.sequence_drafts + 1)
        return min(wanted, max(self.step_sequences + self.sequence_drafts, _VERIFIED_ROWS))
