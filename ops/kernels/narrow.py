"""Shares out the search for top-p's floor, where there are too many live bins for one program.

Each launch is one pass of `floor._search`, with more pivots. The last of a sample's programs to
arrive adds up the blocks' tallies in a fixed order, and narrows the range for the next launch.
Whatever is left after the last launch, `draw_kernel` finishes.
"""

import triton
import triton.language as tl

from . import sample_columns
from .floor import bound_top_p, lowest_floor, whole_masses
from .sample_columns import plane, search_field, setting, weights_of


@triton.jit
def _pivot(low: tl.tensor, high: tl.tensor, index: tl.tensor, PIVOTS: tl.constexpr) -> tl.tensor:
    return tl.fma(high - low, (index + 1).to(tl.float32) * (1 / (PIVOTS + 1)), low)


@triton.jit
def _begin(
    settings: tl.tensor,
    summaries: tl.tensor,
    num_bins: tl.tensor,
    MAX_BINS: tl.constexpr,
    MIN_LIVE_BINS: tl.constexpr,
) -> tl.tuple:
    """Whether a sample's search is worth sharing out, its best score, its goal and its bound."""
    temperature = setting(settings, "temperature", tl.float32)
    top_p = setting(settings, "top_p", tl.float64)
    # After top-k or min-p, the total weight is not known yet, and few bins are live as a rule.
    is_shared = (setting(settings, "top_k", tl.int32) == 0) & (temperature > 0) & (top_p < 1)
    is_shared &= setting(settings, "min_p", tl.float32) == 0
    best, goal, low = 0.0, 0.0, 0.0
    if is_shared:
        bins = tl.arange(0, MAX_BINS)
        best_scores = plane(summaries, "best_scores", num_bins)
        best_of_bins = tl.load(best_scores + bins, bins < num_bins, -float("inf"))
        best = tl.max(best_of_bins, 0)
        masses = whole_masses(plane(summaries, "masses", num_bins), best_of_bins, best, temperature)
        goal, bound = bound_top_p(masses, best, temperature, top_p)
        low = tl.maximum(bound, lowest_floor(best, temperature, 0.0))
        is_shared = tl.sum((best_of_bins >= low).to(tl.int32), 0) >= MIN_LIVE_BINS
    return is_shared, best, goal, low


@triton.jit(do_not_specialize=["is_first", "settings_stride"])
def narrow_kernel(
    all_scores: tl.tensor,
    summaries: tl.tensor,
    settings: tl.tensor,
    is_first: tl.tensor,
    num_bins: tl.tensor,
    settings_stride: tl.tensor,
    summaries_stride: tl.tensor,
    MAX_BINS: tl.constexpr,
    MIN_LIVE_BINS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    PIVOTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One pass. A sample's programs take its blocks in turn, so their number changes no sum."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    sample = tl.program_id(1).to(tl.int64)
    settings += sample * settings_stride
    summaries += sample * summaries_stride
    all_scores += sample * num_bins * sample_columns.BIN
    search = plane(summaries, "search", num_bins)
    if is_first:
        is_open, best, goal, low = _begin(settings, summaries, num_bins, MAX_BINS, MIN_LIVE_BINS)
        high, too_high = best, float("inf")
    else:
        is_open = tl.load(search_field(search, "stage")) == sample_columns.NARROWED
        best = tl.load(search_field(search, "best"))
        goal = tl.load(search_field(search, "goal"))
        low = tl.load(search_field(search, "low"))
        high = tl.load(search_field(search, "high"))
        too_high = tl.load(search_field(search, "too_high"))
    if is_open == 0:
        return

    # A block's tallies lie where its bins do: the pivots', then the ends of the range's scores.
    tallies = plane(summaries, "tallies", num_bins)
    temperature = setting(settings, "temperature", tl.float32)
    for block in range(tl.program_id(0), num_bins // BLOCK_BINS, tl.num_programs(0)):
        bins = block * BLOCK_BINS + tl.arange(0, BLOCK_BINS)
        tokens = bins[:, None] * sample_columns.BIN + tl.arange(0, sample_columns.BIN)[None, :]
        scores = tl.load(all_scores + tokens)
        own = tallies + block * BLOCK_BINS
        tl.store(own + PIVOTS, tl.min(tl.where(scores >= low, scores, float("inf"))))
        tl.store(own + PIVOTS + 1, tl.max(tl.where(scores < too_high, scores, -float("inf"))))
        weights = tl.where(scores >= low, weights_of(scores, best, temperature), 0.0)
        tl.store(plane(summaries, "kept_masses", num_bins) + bins, tl.sum(weights, 1))
        for index in range(PIVOTS):
            is_kept = scores >= _pivot(low, high, tl.full((), index, tl.int32), PIVOTS)
            tl.store(own + index, tl.sum(weights * is_kept.to(tl.float32)))

    tl.debug_barrier()
    arrivals = search_field(search, "arrivals").to(tl.pointer_type(tl.int32))
    if (tl.atomic_add(arrivals, 1) + 1) % tl.num_programs(0) == 0:
        starts = tl.arange(0, MAX_BINS // BLOCK_BINS) * BLOCK_BINS
        is_block = starts < num_bins
        ends = tallies + starts + PIVOTS
        least = tl.min(tl.load(ends, is_block, float("inf"), cache_modifier=".cg"), 0)
        most = tl.max(tl.load(ends + 1, is_block, -float("inf"), cache_modifier=".cg"), 0)
        cells = tallies + starts[:, None] + tl.arange(0, PIVOTS)[None, :]
        totals = tl.sum(tl.load(cells, is_block[:, None], 0.0, cache_modifier=".cg"), 0)
        pivots = _pivot(low, high, tl.arange(0, PIVOTS), PIVOTS)
        raised = tl.maximum(tl.max(tl.where(totals >= goal, pivots, least), 0), least)
        too_high = tl.minimum(tl.min(tl.where(totals >= goal, too_high, pivots), 0), too_high)

        is_settled = least >= most  # one score was in range, so `kept_masses` are those from it up
        stage = tl.where(is_settled, sample_columns.SETTLED, sample_columns.NARROWED)
        tl.store(search_field(search, "stage"), stage)
        tl.store(search_field(search, "best"), best)
        tl.store(search_field(search, "goal"), goal)
        tl.store(search_field(search, "low"), tl.where(is_settled, low, raised))
        tl.store(search_field(search, "high"), tl.minimum(most, too_high))
        tl.store(search_field(search, "too_high"), too_high)
