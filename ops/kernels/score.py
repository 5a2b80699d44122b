"""The sampler's first kernel: many programs score each sample's tokens, and sum up each bin."""

import triton
import triton.language as tl

from .. import sample_tables
from . import sample_columns
from .sample_columns import changes_logits, or_one, plane, search_field, setting, weights_of


@triton.jit
def _divide(dividends: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Quotients that are right in their last bit, since a penalised score may tie with another.

    Triton's `/` is not, and `tl.div_rn` calls a routine for each element.
    """
    inverse = 1 / divisor
    rough = dividends * inverse
    corrected = tl.fma(tl.fma(-rough, divisor, dividends), inverse, rough)
    return tl.where(rough < float("inf"), corrected, rough)


@triton.jit
def _penalize(
    scores: tl.tensor,
    bins: tl.tensor,
    tokens: tl.tensor,
    settings: tl.tensor,
    step_token_ids: tl.tensor,
    sampled_token_ids: tl.tensor,
    counts: tl.tensor,
    counts_width: tl.tensor,
) -> tl.tensor:
    """Bring these tokens' counts up to date, and apply the three penalties."""
    has_count = tokens < counts_width
    seen = tl.load(counts + tokens, has_count, 0)
    newest = step_token_ids + setting(settings, "step_row", tl.int32)
    saves = setting(settings, "saves_counts", tl.int32) != 0
    for age in range(setting(settings, "num_uncounted", tl.int32)):
        token = tl.load(newest - age)
        if token < 0:
            token = tl.load(sampled_token_ids - 1 - token).to(tl.int32)
        is_its_bin = bins[:, None] == token // sample_columns.BIN
        is_it = is_its_bin & (tl.arange(0, sample_columns.BIN) == token % sample_columns.BIN)
        seen += tl.where(is_it, sample_tables.IN_OUTPUT, 0)
        tl.store(counts + tokens, seen, saves & has_count & is_its_bin)

    repetition = setting(settings, "repetition_penalty", tl.float32)
    repeated = tl.where(scores > 0, _divide(scores, repetition), scores * repetition)
    scores = tl.where(seen >= sample_tables.IN_PROMPT, repeated, scores)
    times = (seen // sample_tables.IN_OUTPUT).to(tl.float32)
    scores -= setting(settings, "frequency_penalty", tl.float32) * times
    return scores - tl.where(times > 0, setting(settings, "presence_penalty", tl.float32), 0.0)


@triton.jit
def _mask(
    scores: tl.tensor, bins: tl.tensor, bitmask: tl.tensor, num_words: tl.tensor
) -> tl.tensor:
    """Rule tokens out. A word is loaded for each bin, since a gather would spoil the layout."""
    offsets = tl.arange(0, sample_columns.BIN)[None, :]
    for word in tl.static_range(sample_columns.BIN // 32):
        words = bins[:, None] * (sample_columns.BIN // 32) + word
        bits = tl.load(bitmask + words, words < num_words, 0)
        is_ruled_out = (offsets // 32 == word) & ((bits >> offsets % 32) & 1 == 0)
        scores = tl.where(is_ruled_out, -float("inf"), scores)
    return scores


@triton.jit(do_not_specialize=["settings_stride", "bitmask_words"])
def score_kernel(
    all_scores: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    step_token_ids: tl.tensor,
    sampled_token_ids: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    bitmasks: tl.tensor,
    vocab_size: tl.tensor,
    num_bins: tl.tensor,
    logits_stride: tl.tensor,
    settings_stride: tl.tensor,
    summaries_stride: tl.tensor,
    counts_width: tl.tensor,
    bitmask_words: tl.tensor,
    BLOCK_BINS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """BLOCK_BINS bins of one sample. It stores no scores that nothing will read."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    sample = tl.program_id(1).to(tl.int64)
    settings += sample * settings_stride
    summaries += sample * summaries_stride
    logits += setting(settings, "logits_row", tl.int64) * logits_stride
    if tl.program_id(0) == 0:
        search = plane(summaries, "search", num_bins)
        tl.store(search_field(search, "stage"), 0.0)
        tl.store(search_field(search, "arrivals"), 0.0)
    if setting(settings, "is_wanted", tl.int32) == 0:
        return
    bins = tl.program_id(0) * BLOCK_BINS + tl.arange(0, BLOCK_BINS)
    tokens = bins[:, None] * sample_columns.BIN + tl.arange(0, sample_columns.BIN)[None, :]
    tokens = tl.max_contiguous(tokens, (1, 4))  # so that logits are laid out as counts are
    is_token = tokens < vocab_size

    scores = tl.load(logits + tokens, is_token, -float("inf")).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("inf"))  # a maximum would pass NaN over
    max_logits = tl.max(scores, 1)
    tl.store(plane(summaries, "max_logits", num_bins) + bins, max_logits)
    if setting(settings, "wants_logprob", tl.int32):
        logit_masses = tl.sum(weights_of(scores, max_logits[:, None], 1.0), 1)
        tl.store(plane(summaries, "logit_masses", num_bins) + bins, logit_masses)

    bias_row = setting(settings, "bias_row", tl.int64)
    if bias_row >= 0:
        scores += tl.load(biases + bias_row * vocab_size + tokens, is_token, 0.0)
    slot = setting(settings, "count_slot", tl.int64)
    if slot >= 0:
        counts += slot * counts_width
        scores = _penalize(
            scores, bins, tokens, settings, step_token_ids, sampled_token_ids, counts, counts_width
        )
    bitmask_row = setting(settings, "bitmask_row", tl.int64)
    if bitmask_row >= 0:
        scores = _mask(scores, bins, bitmasks + bitmask_row * bitmask_words, bitmask_words)

    best = max_logits
    if changes_logits(settings):
        best = tl.max(scores, 1)
    tl.store(plane(summaries, "best_scores", num_bins) + bins, best)
    temperature = setting(settings, "temperature", tl.float32)
    is_weighed = (temperature > 0) | (setting(settings, "is_processed", tl.int32) != 0)
    if is_weighed:
        masses = tl.sum(weights_of(scores, best[:, None], or_one(temperature)), 1)
        tl.store(plane(summaries, "masses", num_bins) + bins, masses)
    if is_weighed | changes_logits(settings):
        all_scores += (sample * num_bins + tl.program_id(0) * BLOCK_BINS) * sample_columns.BIN
        cells = tl.arange(0, BLOCK_BINS)[:, None] * sample_columns.BIN
        tl.store(all_scores + cells + tl.arange(0, sample_columns.BIN)[None, :], scores)
