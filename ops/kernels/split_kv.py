"""Lets several programs share one decode's attention, each with its own part of the context.

The last to arrive merges the parts in a fixed order, so results repeat.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .counters import Counters
from .gpu import Gpu
from .split_k import Workspace

_MAX_SPLITS = 32


class Plan(NamedTuple):
    """How one launch splits its contexts."""

    splits: int
    fewest_blocks: int
    """That a split takes, so that a short context uses only some of them."""
    workspace: Workspace | None
    """None if there are too many decodes for the GPU to run all at once."""


class Split(NamedTuple):
    """The blocks of a context that one program takes."""

    oldest: tl.tensor
    """The first position that a row sees."""
    begin: tl.tensor
    end: tl.tensor
    num_used: tl.tensor
    """How many of the context's splits have blocks."""


def plan(gpu: Gpu, q: Tensor, values: Tensor, num_decodes: int) -> Plan:
    """With few decodes, splitting each one's context is what fills the GPU."""
    _, heads, _ = q.shape
    _, kv_heads, value_dim = values.shape
    programs = num_decodes * kv_heads
    splits = min(2 * gpu.processors // programs, _MAX_SPLITS)
    if not splits:
        return Plan(splits=1, fewest_blocks=1, workspace=None)
    # A merge costs as much as several blocks, unless most of the GPU would stand idle without it.
    fewest_blocks = 1 if 5 * programs < gpu.processors else 8
    parts = q.new_empty(num_decodes, heads, splits, part_width(value_dim), dtype=torch.float32)
    return Plan(splits, fewest_blocks, Workspace(parts, Counters.of(q.device).decode))


@triton.jit
def blocks_of_split(
    first_position: tl.tensor,
    num_rows: tl.tensor,
    fewest_blocks: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DECODE: tl.constexpr,
) -> Split:
    """This program's part of the context. Only a decode's is split."""
    oldest = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    begin, end = oldest // BLOCK_N, tl.cdiv(first_position + num_rows, BLOCK_N)
    num_used = 1
    if DECODE:
        blocks_each = tl.maximum(tl.cdiv(end - begin, tl.num_programs(1)), fewest_blocks)
        num_used = tl.cdiv(end - begin, blocks_each)
        begin += tl.program_id(1) * blocks_each
        end = tl.minimum(end, begin + blocks_each)
    return Split(oldest, begin, end, num_used)


@triton.constexpr_function
def part_width(value_dim: int) -> int:
    """A split's result for one head is followed by its log-sum-exp, padded to 16 bytes."""
    return value_dim + 4


@triton.jit
def merge(
    out: tl.tensor, parts: tl.tensor, used_splits: tl.tensor, GROUP: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Merge the splits of a group of heads, each weighted by its softmax's denominator."""
    BLOCK_H: tl.constexpr = triton.next_power_of_2(GROUP)
    BLOCK_V: tl.constexpr = triton.next_power_of_2(DIM)
    BLOCK_S: tl.constexpr = min(max(8192 // (BLOCK_H * BLOCK_V), 1), 8)
    s = tl.arange(0, BLOCK_S)[:, None, None]
    h = tl.arange(0, BLOCK_H)[None, :, None]
    e = tl.arange(0, BLOCK_V)[None, None, :]
    total = tl.zeros((1, BLOCK_H, BLOCK_V), tl.float32)
    lse_max = tl.full((1, BLOCK_H, 1), -1e30, tl.float32)
    weight_sum = tl.zeros((1, BLOCK_H, 1), tl.float32)
    for first in range(0, used_splits, BLOCK_S):
        own = parts + (h * tl.num_programs(1) + first + s) * part_width(DIM)
        exists = (h < GROUP) & (first + s < used_splits)
        lse = tl.load(own + DIM, exists, float("-inf"), cache_modifier=".cg")
        partial = tl.load(own + e, exists & (e < DIM), 0.0, cache_modifier=".cg")
        new_max = tl.maximum(lse_max, tl.max(lse, 0, keep_dims=True))
        weights, decay = tl.exp2(lse - new_max), tl.exp2(lse_max - new_max)
        total = total * decay + tl.sum(partial * weights, 0, keep_dims=True)
        weight_sum = weight_sum * decay + tl.sum(weights, 0, keep_dims=True)
        lse_max = new_max
    result = (total / weight_sum).to(out.dtype.element_ty)
    tl.store(out + h * DIM + e, result, (h < GROUP) & (e < DIM))
