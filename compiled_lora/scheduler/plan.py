"""One step as plain data: the plan that the scheduler makes, and the result that comes back.

vLLM calls these `SchedulerOutput` and `ModelRunnerOutput`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..adapters.adapter import Placement, Upload
from ..api.sampling_params import SamplingParams
from ..images.processed import Indices, ProcessedImage
from ..kv_cache.page_table import Fork


def placeholder(sample_index: int) -> int:
    """The token id that stands for a sample of the previous step, which only the device has."""
    return -1 - sample_index


class StateRoute(NamedTuple):
    """Where a chunk's recurrent state comes from and goes."""

    source_slot: int = 0
    """0 for a state of zeros."""
    saves: Mapping[int, int] = {}
    """The slot that takes the state, by how many of the sequence's tokens it has then taken in."""


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. A step's rows are its chunks' tokens, end to end."""

    token_ids: Sequence[int]
    """Any of them may be a `placeholder`."""
    first_position: int
    pages: Sequence[int]
    """For each page of the sequence's tokens, its number in each layer group."""
    tile_span: range = range(0)
    """The step's rank tiles that these rows use."""
    adapted_from: int = 0
    """Rows at earlier positions use none."""
    states: StateRoute = StateRoute()
    uses_long_rope: bool = False
    is_summed: bool = False
    """Whether a pooling needs the final hidden state of each of its rows."""
    position_offsets: Indices | None = None
    """For each row, what images add to its position on each of RoPE's axes."""
    two_way_spans: Sequence[range] = ()
    """Ranges of its positions whose rows see one another, in the layers that are two-way."""


class CountRoute(NamedTuple):
    """Where a penalised sample finds how often its sequence has had each token."""

    slot: int = -1
    """-1 for a sample without penalties."""
    num_uncounted: int = 0
    """The answer's newest tokens, which the slot lacks: those of the rows up to the sample's."""
    is_saved: bool = False
    """Whether the slot keeps them."""


class CountUpdate(NamedTuple):
    """Known tokens that a slot of counts takes in before the step."""

    slot: int
    prompt_token_ids: Sequence[int]
    """If there are any, the slot starts afresh."""
    output_token_ids: Sequence[int] = ()
    vocab_size: int = 0
    """Its adapter's, if that has its own."""


class Sample(NamedTuple):
    """A row from which a token is drawn. A sequence has one, and one more for each draft.

    The answers of one request draw their first tokens from the same row.
    """

    row: int
    params: SamplingParams = SamplingParams(temperature=0)
    uniform: float = 0.0
    """The random number, in [0, 1), that decides the draw."""
    banned_token_ids: Sequence[int] = ()
    counts: CountRoute = CountRoute()


Bitmasks: TypeAlias = Mapping[int, bytes]
"""By the index of a sample, a bit for each token that its grammar allows, lowest first."""


class PromptScore(NamedTuple):
    """Consecutive rows of a prompt, whose next tokens' log-probabilities are wanted."""

    first_row: int
    next_token_ids: Sequence[int]
    num_logprobs: int


class Pooling(NamedTuple):
    """Consecutive rows of a prompt, the sum of whose final hidden states is wanted."""

    rows: range
    sample_index: int | None = None
    """Set if only the prompt's last row is wanted, which is that sample's."""
    classifier: Placement | None = None
    """The adapter whose head turns that row into logits."""


Pooled: TypeAlias = NDArray[np.float64]
"""The result of a pooling: a sum of hidden states, or a head's logits."""


class PlacedAdapter(NamedTuple):
    """An adapter as a step uses it."""

    placement: Placement
    scale: float


class VocabularyEdit(NamedTuple):
    """Rows, and their samples, whose adapters change the embedding or the head's tokens."""

    adapters: Sequence[PlacedAdapter]
    """Only the first may have tokens of its own."""
    rows: slice
    samples: slice


class Encoding(NamedTuple):
    """An image for the tower, and the key under which its features are then kept."""

    key: bytes
    image: ProcessedImage
    adapters: Sequence[PlacedAdapter]


class FeatureRows(NamedTuple):
    """Some of an image's features, and the row that each goes to."""

    key: bytes
    features: slice
    rows: Indices


class StepImages(NamedTuple):
    """What a step has of images."""

    encodings: Sequence[Encoding]
    rows: Sequence[FeatureRows]
    kept: frozenset[bytes]
    """The keys of the features that stay on the device. Any others go before the tower runs."""


@dataclass(frozen=True)
class StepPlan:
    """All that the runner needs for one step."""

    chunks: Sequence[Chunk]
    samples: Sequence[Sample] = ()
    prompt_scores: Sequence[PromptScore] = ()
    adapters: Sequence[PlacedAdapter] = ()
    """The step's rank tiles are these adapters' tiles, end to end."""
    uploads: Sequence[Upload] = ()
    """Adapters to copy into the pool, for this step or a later one."""
    vocabulary_edits: Sequence[VocabularyEdit] = ()
    count_updates: Sequence[CountUpdate] = ()
    forks: Sequence[Fork] = ()
    """One for each answer that draws from another's last row. Its copies follow the model."""
    has_grammars: bool = False
    """If so, its samples wait for `Bitmasks`, which follow from the result of the step before."""
    poolings: Sequence[Pooling] = ()
    """Only rank 0 computes them, since every rank has the whole hidden states."""
    images: StepImages | None = None


class TokenLogprobs(NamedTuple):
    """One token's log-probability and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True)
class StepResult:
    """What a step has computed, in the order of its plan."""

    token_ids: Sequence[int]
    """One for each sample."""
    logprobs: Mapping[int, TokenLogprobs] = field(default_factory=dict)
    """By the index of each sample that asked."""
    prompt_logprobs: Sequence[Sequence[TokenLogprobs]] = ()
    """One list for each prompt score."""
    void_samples: Mapping[int, float] = field(default_factory=dict)
    """By index, the samples whose token means nothing, each with its best score: not finite."""
    pooled: Sequence[Pooled] = ()
    """One for each pooling."""


class PendingResult(Protocol):
    """A step that may still be running."""

    def wait(self) -> StepResult: ...
