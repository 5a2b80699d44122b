"""Lays the work that the scheduler has chosen out in rows, as a `Plan`."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ..step import Edit, Mix, Placement, Plan, Sample, Score, Span
from .residency import Residency, tiles_of
from .sequence import Sequence


class Launched(NamedTuple):
    """Whose samples and scores a plan holds, in order."""

    sampled: list[tuple[Sequence, int]]
    """Each with its number of drafts."""
    scored: list[Sequence]


Work: TypeAlias = list[tuple[Sequence, int]]
"""Sequences, each with its number of tokens."""


def lay_out(work: Work, residency: Residency) -> tuple[Plan, Launched]:
    """Rows are ordered by adapter, so that a block of them uses few tiles."""
    groups: dict[Mix, Work] = {}
    for item in work:
        groups.setdefault(item[0].mix, []).append(item)
    spans: list[Span] = []
    samples: list[Sample] = []
    scores: list[Score] = []
    adapters: list[Placement] = []
    scales: list[float] = []
    edits: list[Edit] = []
    launched, row, tiles = Launched([], []), 0, (0, 0)
    for mix, members in _spread(groups):
        tiles = (tiles[1], tiles[1] + tiles_of(mix))
        adapters += (residency.placement(adapter) for adapter, _ in mix)
        scales += (scale for _, scale in mix)
        first_row, first_sample = row, len(samples)
        for sequence, count in members:
            start, end = sequence.cached, sequence.cached + count
            tokens, pages = sequence.tokens[start:end], sequence.pages[:]
            tokens.extend(sequence.drafts)
            spans.append(Span(tokens, start, pages, tiles, sequence.adapted_from))
            sequence.cached = end
            if sequence.unscored and (score := sequence.start_score(row - start)):
                scores.append(score)
                launched.scored.append(sequence)
            if end == len(sequence.tokens):
                samples += sequence.start_samples(row + count - 1, len(samples))
                launched.sampled.append((sequence, len(sequence.drafts)))
            row += len(tokens)
        if editing := [(residency.placement(a), s) for a, s in mix if a.vocab_size]:
            edits.append(Edit(editing, slice(first_row, row), slice(first_sample, len(samples))))
    return Plan(spans, samples, scores, adapters, scales, residency.take_uploads(), edits), launched


def _spread(groups: dict[Mix, Work]) -> Iterator[tuple[Mix, Work]]:
    """An order in which each block of rows has as many tiles, since a kernel waits for its last."""
    sizes = [(sum(n for _, n in work), tiles_of(mix), mix) for mix, work in groups.items()]
    all_rows, all_tiles = sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    left, lead = deque(sorted(sizes, key=lambda size: -size[1] / size[0])), 0
    while left:
        rows, tiles, mix = left.pop() if lead > 0 else left.popleft()
        lead += tiles * all_rows - rows * all_tiles
        yield mix, groups[mix]
