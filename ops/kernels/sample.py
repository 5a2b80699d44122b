"""Launches the sampler's kernels.

No block's size follows the number of samples, so each sample's sums have one order in any batch.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..sample_tables import Drawn
from .draw import draw_kernel
from .gpu import Gpu, launch
from .narrow import narrow_kernel
from .sample_columns import BIN, PLANES
from .score import score_kernel


class SampleConfig(NamedTuple):
    """The sizes of the kernels' blocks."""

    score_bins: int = 32
    score_warps: int = 8
    score_registers: int = 64
    """The kernel waits for memory, so it is better to have more programs in flight."""
    num_narrowings: int = 5
    min_narrowed_bins: int = 192
    narrow_bins: int = 64
    """A multiple of `score_bins`, with room for the tallies of the pivots and two more."""
    narrow_pivots: int = 8
    narrow_warps: int = 8
    draw_bins: int = 32
    draw_warps: int = 16
    draw_pivots: int = 3
    """At least 3, so that one of them rounds up to the higher of two adjacent numbers."""
    max_bins: int = 2048
    """One build serves every vocabulary of up to so many bins, whatever tokens adapters add."""


_CONFIG = SampleConfig()


def sample(
    logits: Tensor,
    settings: Tensor,
    step_token_ids: Tensor,
    sampled_token_ids: Tensor,
    counts: Tensor,
    biases: Tensor,
    bitmasks: Tensor,
    config: SampleConfig = _CONFIG,
) -> tuple[Tensor, Tensor]:
    """`ops.sample.sample`. Its tensors must be contiguous."""
    gpu = Gpu.of(logits.device)
    num_samples = len(settings)
    vocab_size = logits.shape[1]
    num_blocks = triton.cdiv(vocab_size, config.narrow_bins * BIN)
    num_bins = num_blocks * config.narrow_bins
    max_bins = max(config.max_bins, triton.next_power_of_2(num_bins))
    scores = logits.new_empty(num_samples, num_bins, BIN, dtype=torch.float32)
    summaries = scores.new_empty(num_samples, len(PLANES), num_bins)
    drawn = settings.new_empty(num_samples, len(Drawn._fields))
    sizes = (vocab_size, num_bins, logits.stride(0), settings.stride(0), summaries.stride(0))
    registers = {"maxnreg": config.score_registers} if gpu.architecture.startswith("sm_") else {}
    launch(
        score_kernel, (num_bins // config.score_bins, num_samples), gpu,
        scores, summaries, logits, settings, step_token_ids, sampled_token_ids,
        counts, biases, bitmasks, *sizes, counts.shape[1], bitmasks.shape[1],
        BLOCK_BINS=config.score_bins, num_warps=config.score_warps, **registers,
    )  # fmt: skip
    # No more programs than run at once: for most samples they have nothing to do.
    num_programs = min(max(2 * gpu.processors // max(num_samples, 1), 1), num_blocks)
    for index in range(config.num_narrowings):
        launch(
            narrow_kernel, (num_programs, num_samples), gpu,
            scores, summaries, settings, int(index == 0),
            num_bins, settings.stride(0), summaries.stride(0),
            MAX_BINS=max_bins, MIN_LIVE_BINS=config.min_narrowed_bins,
            BLOCK_BINS=config.narrow_bins, PIVOTS=config.narrow_pivots,
            num_warps=config.narrow_warps,
        )  # fmt: skip
    launch(
        draw_kernel, (num_samples,), gpu,
        drawn, sampled_token_ids, scores, summaries, logits, settings, *sizes, drawn.stride(0),
        MAX_BINS=max_bins, BLOCK_BINS=config.draw_bins, PIVOTS=config.draw_pivots,
        num_warps=config.draw_warps,
    )  # fmt: skip
    return drawn, scores.flatten(1)[:, :vocab_size]
