"""Lays the work that the scheduler has chosen out in rows, as a step's plan."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias, cast

from ..adapters.adapter import Mix
from ..adapters.store.pool_allocator import PoolAllocator
from ..kv_cache.page_table import Fork, PageTable
from .features import FeatureCache
from .plan import (
    Chunk,
    CountUpdate,
    Encoding,
    FeatureRows,
    PlacedAdapter,
    Pooling,
    PromptScore,
    Sample,
    StateRoute,
    StepImages,
    StepPlan,
    VocabularyEdit,
)
from .pooling import PoolingSequence
from .sequence import Sequence

ScheduledTokens: TypeAlias = dict[Sequence, int]
"""How many tokens of each sequence a step runs, not counting drafts."""
Forks: TypeAlias = dict[Sequence, dict[Sequence, Fork]]
"""For sequences whose prompts end in a step, the other answers that start from there."""


class Batch:
    """A step's plan, and the sequences to which each part of its result belongs.

    Rows are ordered by adapter, so that a kernel's block of rows meets few rank tiles. Building a
    batch moves its sequences on, as if the step had run.
    """

    def __init__(
        self, scheduled: ScheduledTokens, forks: Forks, pool: PoolAllocator, features: FeatureCache
    ) -> None:
        self.sampled: dict[Sequence, int] = {}
        """In the order of the plan's samples, each with its number of drafts."""
        self.scored: list[Sequence] = []
        """In the order of the plan's prompt scores."""
        self.pooled: dict[PoolingSequence, Pooling] = {}
        """In the order of the plan's poolings."""
        self.constrained: dict[Sequence, int] = {}
        """Those of `sampled` that have a grammar, each with the index of its first sample."""
        self._forks = forks
        self._pool = pool
        self._chunks: list[Chunk] = []
        self._samples: list[Sample] = []
        self._count_updates: list[CountUpdate] = []
        self._prompt_scores: list[PromptScore] = []
        self._adapters: list[PlacedAdapter] = []
        self._edits: list[VocabularyEdit] = []
        self._feature_rows: list[FeatureRows] = []
        self._num_rows = 0
        self._num_tiles = 0

        by_mix: dict[Mix, ScheduledTokens] = {}
        for sequence, num_tokens in scheduled.items():
            by_mix.setdefault(sequence.mix, {})[sequence] = num_tokens
        for mix in _balanced_order(by_mix):
            self._add_mix(mix, by_mix[mix])
        self.plan = StepPlan(
            chunks=self._chunks,
            samples=self._samples,
            prompt_scores=self._prompt_scores,
            adapters=self._adapters,
            uploads=pool.take_uploads(),
            vocabulary_edits=self._edits,
            count_updates=self._count_updates,
            forks=[fork for own in forks.values() for fork in own.values()],
            has_grammars=bool(self.constrained),
            poolings=list(self.pooled.values()),
            images=self._step_images(features) if self._feature_rows else None,
        )

    def _step_images(self, features: FeatureCache) -> StepImages:
        encodings = [
            Encoding(key, image, self._placed(mix.for_tower()))
            for key, (image, mix) in features.wanted.items()
        ]
        return StepImages(encodings, self._feature_rows, features.kept_keys())

    def _placed(self, mix: Mix) -> list[PlacedAdapter]:
        return [PlacedAdapter(self._pool.placement(adapter), scale) for adapter, scale in mix]

    def _add_mix(self, mix: Mix, scheduled: ScheduledTokens) -> None:
        placed = self._placed(mix)
        self._adapters += placed
        tile_span = range(self._num_tiles, self._num_tiles + mix.num_tiles)
        self._num_tiles = tile_span.stop

        first_row = self._num_rows
        first_sample = len(self._samples)
        for sequence, num_tokens in scheduled.items():
            self._add_sequence(sequence, num_tokens, tile_span)
        if editing := [each for each in placed if each.placement.adapter.vocab_size]:
            rows = slice(first_row, self._num_rows)
            samples = slice(first_sample, len(self._samples))
            self._edits.append(VocabularyEdit(editing, rows, samples))

    def _add_sequence(self, sequence: Sequence, num_tokens: int, tile_span: range) -> None:
        first_row = self._num_rows
        start = sequence.num_computed_tokens
        end = sequence.num_computed_tokens = start + num_tokens
        token_ids = sequence.token_ids[start:end]
        token_ids.extend(sequence.draft_token_ids)
        table = sequence.page_table
        chunk = Chunk(
            token_ids,
            start,
            table.pages[:],
            tile_span,
            sequence.adapted_from,
            _state_route(table, start, start + len(token_ids)),
            sequence.uses_long_rope,
        )
        self._chunks.append(self._with_images(chunk, sequence) if sequence.images else chunk)
        self._num_rows += len(token_ids)

        if sequence.num_unscored_tokens and (
            score := sequence.request_prompt_score(first_row - start)
        ):
            self._prompt_scores.append(score)
            self.scored.append(sequence)
        if sequence.is_pooled:
            self._add_pooling(cast(PoolingSequence, sequence), first_row - start)
        if end == len(sequence.token_ids):
            self._add_samples(sequence, self._num_rows - len(sequence.draft_token_ids) - 1)
            for fork in self._forks.get(sequence, ()):
                self._add_samples(fork, self._num_rows - 1)

    def _with_images(self, chunk: Chunk, sequence: Sequence) -> Chunk:
        """The step's next chunk, as its prompt's images make it. Their rows in it are noted."""
        assert sequence.images is not None
        start = chunk.first_position
        end = start + len(chunk.token_ids)
        for placed in sequence.images.between(start, end):
            features = placed.features_between(start, end)
            rows = placed.positions[features] + (self._num_rows - start)
            self._feature_rows.append(
                FeatureRows(sequence.feature_key(placed.image), features, rows)
            )
        # The prefix cache may have supplied a span's start, but no chunk ends inside one.
        spans = sequence.images.two_way_spans
        return chunk._replace(
            position_offsets=sequence.images.position_offsets(start, end),
            two_way_spans=[
                range(max(s.start, start), s.stop) for s in spans if start < s.stop <= end
            ],
        )

    def _add_pooling(self, sequence: PoolingSequence, row_of_position_zero: int) -> None:
        """Pool the newest chunk. If that ends the prompt, its sample must be the next."""
        head = self._pool.placement(sequence.classifier) if sequence.classifier else None
        if pooling := sequence.request_pooling(row_of_position_zero, len(self._samples), head):
            self.pooled[sequence] = pooling
            if pooling.sample_index is None:
                self._chunks[-1] = self._chunks[-1]._replace(is_summed=True)

    def _add_samples(self, sequence: Sequence, row: int) -> None:
        if sequence.count_slot is not None and (update := sequence.request_count_update()):
            self._count_updates.append(update)
        if sequence.has_grammar:
            self.constrained[sequence] = len(self._samples)
        self._samples += sequence.request_samples(row, len(self._samples))
        self.sampled[sequence] = len(sequence.draft_token_ids)


_NO_STATES = StateRoute()


def _state_route(table: PageTable, start: int, end: int) -> StateRoute:
    if not table.states:
        return _NO_STATES
    saves = {position: slot for position, slot in table.states.items() if start < position <= end}
    return StateRoute(table.source_slot, saves)


class _Demand(NamedTuple):
    """What one mix adds to a step."""

    mix: Mix
    num_rows: int
    num_tiles: int


def _balanced_order(by_mix: Mapping[Mix, ScheduledTokens]) -> Iterator[Mix]:
    """An order in which each block of rows has as many tiles, since a kernel waits for its last."""
    demands = [_Demand(mix, sum(own.values()), mix.num_tiles) for mix, own in by_mix.items()]
    total_rows = sum(demand.num_rows for demand in demands)
    total_tiles = sum(demand.num_tiles for demand in demands)
    densest_first = deque(sorted(demands, key=lambda demand: -demand.num_tiles / demand.num_rows))
    excess_tiles = 0  # over the average so far, times total_rows
    while densest_first:
        demand = densest_first.pop() if excess_tiles > 0 else densest_first.popleft()
        excess_tiles += demand.num_tiles * total_rows - demand.num_rows * total_tiles
        yield demand.mix
