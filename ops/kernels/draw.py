"""The sampler's last kernel: one program for each sample picks a bin, and then a token in it."""

import triton
import triton.language as tl

from . import sample_columns
from .floor import ScoredRow, truncate, whole_masses
from .sample_columns import changes_logits, or_one, plane, report, setting, weights_of


@triton.jit
def _invert(weights: tl.tensor, fraction: tl.tensor) -> tl.tuple:
    """The entry in which a fraction of the total weight ends, and the fraction of that entry.

    Whatever the rounding, the entry has some weight.
    """
    weights = weights.to(tl.float64)
    entries = tl.arange(0, weights.numel)
    goal = fraction * tl.sum(weights, 0)
    starts = tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, entries, weights.numel), 0)
    entry = tl.max(tl.where((weights > 0) & (starts <= goal), entries, first), 0)
    within = (goal - starts) / tl.where(weights > 0, weights, 1.0)
    return entry, tl.sum(tl.where(entries == entry, within, 0.0), 0)


@triton.jit
def _draw(
    row: ScoredRow, settings: tl.tensor, BLOCK_BINS: tl.constexpr, PIVOTS: tl.constexpr
) -> tl.tuple:
    """A token, the floor, and the total weight from that up."""
    floor, masses = truncate(row, settings, BLOCK_BINS, PIVOTS)
    chosen_bin, fraction = _invert(masses, setting(settings, "uniform", tl.float64))
    first_token = chosen_bin * sample_columns.BIN
    scores = tl.load(row.scores + first_token + tl.arange(0, sample_columns.BIN))
    weights = weights_of(scores, tl.max(scores, 0), row.temperature)
    offset, _ = _invert(tl.where(scores >= floor, weights, 0.0), fraction)
    return first_token + offset, floor, tl.sum(masses, 0)


@triton.jit
def _report_value(
    drawn: tl.tensor,
    values: tl.tensor,
    token: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A token's logit or score, and its rank among these values."""
    value = tl.load(values + token).to(tl.float32)
    counts = tl.zeros((BLOCK,), tl.int32)
    for block in range(tl.cdiv(vocab_size, BLOCK)):
        tokens = block * BLOCK + tl.arange(0, BLOCK)
        others = tl.load(values + tokens, tokens < vocab_size, -float("inf")).to(tl.float32)
        counts += (others > value).to(tl.int32)
    report(drawn, "value", value)
    report(drawn, "rank", tl.sum(counts, 0) + 1)


@triton.jit(do_not_specialize=["settings_stride", "drawn_stride"])
def draw_kernel(
    drawn: tl.tensor,
    sampled_token_ids: tl.tensor,
    all_scores: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    vocab_size: tl.tensor,
    num_bins: tl.tensor,
    logits_stride: tl.tensor,
    settings_stride: tl.tensor,
    summaries_stride: tl.tensor,
    drawn_stride: tl.tensor,
    MAX_BINS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    PIVOTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One sample's `Drawn`."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    sample = tl.program_id(0).to(tl.int64)
    settings += sample * settings_stride
    summaries += sample * summaries_stride
    all_scores += sample * num_bins * sample_columns.BIN
    drawn += sample * drawn_stride
    logits += setting(settings, "logits_row", tl.int64) * logits_stride
    if setting(settings, "is_wanted", tl.int32) == 0:
        return
    bins = tl.arange(0, MAX_BINS)
    is_bin = bins < num_bins
    max_logits = tl.load(plane(summaries, "max_logits", num_bins) + bins, is_bin, -float("inf"))
    best_of_bins = tl.load(plane(summaries, "best_scores", num_bins) + bins, is_bin, -float("inf"))
    max_logit = tl.max(max_logits, 0)
    best = tl.where(tl.abs(max_logit) < float("inf"), tl.max(best_of_bins, 0), float("nan"))

    temperature = setting(settings, "temperature", tl.float32)
    token, floor, total = 0, -float("inf"), 1.0
    if tl.abs(best) < float("inf"):
        if temperature == 0:
            best_bin = tl.min(tl.where(best_of_bins == best, bins, num_bins), 0)
            tokens = best_bin * sample_columns.BIN + tl.arange(0, sample_columns.BIN)
            if changes_logits(settings):
                scores = tl.load(all_scores + tokens)
            else:
                scores = tl.load(logits + tokens, tokens < vocab_size, 0.0).to(tl.float32)
            token = tl.min(tl.where(scores == best, tokens, vocab_size), 0)
        else:
            row = ScoredRow(
                all_scores,
                plane(summaries, "masses", num_bins),
                plane(summaries, "kept_masses", num_bins),
                plane(summaries, "search", num_bins),
                plane(summaries, "live_bins", num_bins).to(tl.pointer_type(tl.int32)),
                best_of_bins,
                best,
                temperature,
            )
            token, floor, total = _draw(row, settings, BLOCK_BINS, PIVOTS)
    tl.store(sampled_token_ids + sample, token)
    report(drawn, "token_id", token)
    report(drawn, "best_score", best)

    if setting(settings, "wants_logprob", tl.int32):
        COUNTED: tl.constexpr = 4 * BLOCK_BINS * sample_columns.BIN
        if setting(settings, "is_processed", tl.int32):
            _report_value(drawn, all_scores, token, vocab_size, COUNTED)
            if temperature == 0:
                total = tl.sum(
                    whole_masses(plane(summaries, "masses", num_bins), best_of_bins, best, 1.0)
                )
            max_value, temperature = best, or_one(temperature)
        else:
            _report_value(drawn, logits, token, vocab_size, COUNTED)
            total = tl.sum(
                whole_masses(plane(summaries, "logit_masses", num_bins), max_logits, max_logit, 1.0)
            )
            max_value, temperature, floor = max_logit, 1.0, -float("inf")
        report(drawn, "max_value", max_value)
        report(drawn, "temperature", temperature)
        report(drawn, "log_total", tl.log(total))
        report(drawn, "floor", floor)
