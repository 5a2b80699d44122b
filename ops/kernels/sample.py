"""Launches the sampler's two kernels.

No size here follows the number of samples, so each sample's sums have one order in any batch.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ..sample_tables import Drawn
from .draw import draw_kernel
from .gpu import Gpu, launch
from .sample_columns import BIN, PLANES
from .score import score_kernel


class SampleConfig(NamedTuple):
    """The sizes of the two kernels' blocks."""

    score_bins: int = 32
    score_warps: int = 8
    draw_bins: int = 32
    draw_warps: int = 16
    pivots: int = 7
    """At least 3, so that one of them rounds up to the higher of two adjacent numbers."""
    max_bins: int = 4096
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
) -> Tensor:
    """`ops.sample.sample`. Its tensors must be contiguous."""
    gpu = Gpu.of(logits.device)
    num_samples = len(settings)
    vocab_size = logits.shape[1]
    num_blocks = triton.cdiv(vocab_size, config.score_bins * BIN)
    num_bins = num_blocks * config.score_bins
    scores = logits.new_empty(num_samples, num_bins, BIN, dtype=torch.float32)
    summaries = scores.new_empty(num_samples, len(PLANES), num_bins)
    drawn = settings.new_empty(num_samples, len(Drawn._fields))
    sizes = (vocab_size, num_bins, logits.stride(0), settings.stride(0), summaries.stride(0))
    launch(
        score_kernel, (num_blocks, num_samples), gpu,
        scores, summaries, logits, settings, step_token_ids, sampled_token_ids,
        counts, biases, bitmasks, *sizes, counts.shape[1], bitmasks.shape[1],
        BLOCK_BINS=config.score_bins, num_warps=config.score_warps,
    )  # fmt: skip
    launch(
        draw_kernel, (num_samples,), gpu,
        drawn, sampled_token_ids, scores, summaries, logits, settings, *sizes, drawn.stride(0),
        MAX_BINS=max(config.max_bins, triton.next_power_of_2(num_bins)),
        BLOCK_BINS=config.draw_bins, PIVOTS=config.pivots, num_warps=config.draw_warps,
    )  # fmt: skip
    return drawn
