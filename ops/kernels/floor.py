"""Finds the lowest score that min-p, top-k and top-p keep, in one program and without a sort.

A bin is *live* if its best score reaches a bound on that floor, and no other bin is read. So the
work follows the number of likely tokens, and not the size of the vocabulary.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import sample_columns
from .sample_columns import search_field, setting, weights_of


class ScoredRow(NamedTuple):
    """One sample, as `score_kernel` has left it."""

    scores: tl.tensor
    """A pointer, as are the next four, which are planes of its summaries."""
    masses: tl.tensor
    kept_masses: tl.tensor
    search: tl.tensor
    live_bins: tl.tensor
    best_of_bins: tl.tensor
    best: tl.tensor
    temperature: tl.tensor


@triton.jit
def _list_live_bins(row: ScoredRow, bound: tl.tensor) -> tl.tensor:
    """List, in order, the bins that have a score of at least `bound`. Returns how many."""
    is_live = row.best_of_bins >= bound
    places = tl.cumsum(is_live.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(row.live_bins + places - 1, tl.arange(0, is_live.numel), is_live)
    tl.debug_barrier()
    return tl.max(places, 0)


@triton.jit
def _load_live(
    row: ScoredRow, first: tl.tensor, num_live: tl.tensor, BLOCK_BINS: tl.constexpr
) -> tl.tensor:
    """The scores of the next live bins, and -inf past the last."""
    places = first + tl.arange(0, BLOCK_BINS)[:, None]
    bins = tl.load(row.live_bins + places, places < num_live, 0)
    tokens = bins * sample_columns.BIN + tl.arange(0, sample_columns.BIN)[None, :]
    return tl.load(row.scores + tokens, places < num_live, -float("inf"))


@triton.jit
def _search(
    row: ScoredRow,
    low: tl.tensor,
    too_high: tl.tensor,
    goal: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> tl.tensor:
    """The highest floor in [low, too_high) that keeps `goal` tokens, or tokens of so much weight.

    Each pass over the live bins tries PIVOTS floors, evenly spaced, and also draws the range in to
    the scores that are in it. So it ends with one score, however many tokens share that.
    """
    num_live = _list_live_bins(row, low)
    high = tl.minimum(row.best, too_high)
    while low < high:
        ahead = _load_live(row, 0, num_live, BLOCK_BINS)
        pivots: tl.tuple = ()
        totals: tl.tuple = ()
        for index in tl.static_range(PIVOTS):
            pivots += (low + (high - low) * ((index + 1) / (PIVOTS + 1)),)
            totals += (tl.zeros_like(ahead),)
        least = tl.full(ahead.shape, float("inf"), tl.float32)
        most = -least
        for first in range(0, num_live, BLOCK_BINS):
            scores = ahead
            ahead = _load_live(row, first + BLOCK_BINS, num_live, BLOCK_BINS)
            amounts = weights_of(scores, row.best, row.temperature) if BY_WEIGHT else 1.0
            added: tl.tuple = ()
            for index in tl.static_range(PIVOTS):
                total = totals[index]
                added += (tl.where(scores >= pivots[index], total + amounts, total),)
            totals = added
            least = tl.where(scores >= low, tl.minimum(least, scores), least)
            most = tl.where(scores < too_high, tl.maximum(most, scores), most)
        low = tl.min(least)
        for index in tl.static_range(PIVOTS):
            is_enough = tl.sum(totals[index]) >= goal
            low = tl.where(is_enough, tl.maximum(low, pivots[index]), low)
            too_high = tl.where(is_enough, too_high, tl.minimum(too_high, pivots[index]))
        high = tl.minimum(tl.max(most), too_high)
    return low


@triton.jit
def _bound_top_k(row: ScoredRow, low: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A score from `low` up that `top_k` bins reach, and few more, if so many reach `low`."""
    high = row.best
    num_halvings = 0
    while num_halvings < 24:
        middle = low + (high - low) * 0.5
        num_reaching = tl.sum((row.best_of_bins >= middle).to(tl.int32), 0)
        is_enough = num_reaching >= top_k
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle)
        num_halvings = tl.where(is_enough & (num_reaching <= top_k + 8), 24, num_halvings + 1)
    return low


@triton.jit
def _load_kept_masses(row: ScoredRow, floor: tl.tensor) -> tl.tensor:
    is_live = row.best_of_bins >= floor
    return tl.load(row.kept_masses + tl.arange(0, is_live.numel), is_live, 0.0)


@triton.jit
def _masses_from(row: ScoredRow, floor: tl.tensor, BLOCK_BINS: tl.constexpr) -> tl.tensor:
    """For each bin, the weight of its tokens from `floor` up."""
    num_live = _list_live_bins(row, floor)
    ahead = _load_live(row, 0, num_live, BLOCK_BINS)
    for first in range(0, num_live, BLOCK_BINS):
        scores = ahead
        ahead = _load_live(row, first + BLOCK_BINS, num_live, BLOCK_BINS)
        weights = tl.where(scores >= floor, weights_of(scores, row.best, row.temperature), 0.0)
        places = first + tl.arange(0, BLOCK_BINS)[:, None]
        bins = tl.load(row.live_bins + places, places < num_live, 0)
        tl.store(row.kept_masses + bins, tl.sum(weights, 1, keep_dims=True), places < num_live)
    tl.debug_barrier()
    return _load_kept_masses(row, floor)


@triton.jit
def whole_masses(
    masses: tl.tensor, best_of_bins: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """From a pointer to the plane "masses", the weight of each bin's tokens."""
    own = tl.load(masses + tl.arange(0, best_of_bins.numel), best_of_bins > -float("inf"), 0.0)
    return own * weights_of(best_of_bins, best, temperature)


@triton.jit
def lowest_floor(best: tl.tensor, temperature: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """The floor of min-p, but none so low that it would keep weights that are 0 in float32."""
    return best + temperature * tl.maximum(tl.log(tl.cast(min_p, tl.float32)), -104.0)


@triton.jit
def bound_top_p(
    masses: tl.tensor, best: tl.tensor, temperature: tl.tensor, top_p: tl.tensor
) -> tl.tuple:
    """The weight that top-p keeps of these bins', and a score that is no higher than its floor."""
    total = tl.sum(masses.to(tl.float64), 0)
    # Tokens that are lighter than this weigh less, all together, than top-p leaves out.
    max_tokens = tl.sum((masses > 0).to(tl.int32), 0) * sample_columns.BIN
    negligible = ((1 - top_p) * total).to(tl.float32) / (2 * max_tokens)
    return (top_p * total).to(tl.float32), best + temperature * tl.log(negligible)


@triton.jit
def truncate(
    row: ScoredRow, settings: tl.tensor, BLOCK_BINS: tl.constexpr, PIVOTS: tl.constexpr
) -> tl.tuple:
    """A sample's floor, and for each bin the weight of its tokens that are kept."""
    top_k = setting(settings, "top_k", tl.int32)
    top_p = setting(settings, "top_p", tl.float64)
    min_p = setting(settings, "min_p", tl.float32)
    stage = tl.load(search_field(row.search, "stage"))
    floor = lowest_floor(row.best, row.temperature, min_p)
    too_high = tl.full((), float("inf"), tl.float32)
    if top_k > 0:
        bound = _bound_top_k(row, floor, top_k)
        floor = _search(row, bound, too_high, top_k, False, BLOCK_BINS, PIVOTS)
    if (top_k > 0) | (min_p > 0):
        masses = _masses_from(row, floor, BLOCK_BINS)
    else:
        masses = whole_masses(row.masses, row.best_of_bins, row.best, row.temperature)

    if stage == sample_columns.SETTLED:
        floor = tl.load(search_field(row.search, "low"))
        masses = _load_kept_masses(row, floor)
    elif top_p < 1:
        goal, bound = bound_top_p(masses, row.best, row.temperature, top_p)
        if stage == sample_columns.NARROWED:
            bound = tl.load(search_field(row.search, "low"))
            too_high = tl.load(search_field(row.search, "too_high"))
        floor = _search(row, tl.maximum(floor, bound), too_high, goal, True, BLOCK_BINS, PIVOTS)
        masses = _masses_from(row, floor, BLOCK_BINS)
    return floor, masses
