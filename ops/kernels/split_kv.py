"""Lets several programs share one decode's attention, each with its own part of the context.

The last to arrive merges the parts in a fixed order, so results repeat.
"""

from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .context import oldest_seen
from .counters import Counters
from .gpu import Gpu
from .split_k import Workspace

_MAX_SPLITS = 32
_FEW_SPLITS = 16
"""More are slower to merge, which pays only while processors would otherwise stand idle."""


class Plan(NamedTuple):
    """How one launch splits its contexts."""

    splits: int
    fewest_blocks: int
    """That a split takes, so that a short context uses only some of them."""
    workspace: Workspace | None
    """None if there are too many decodes for the GPU to run all at once."""


UNSPLIT: Final = Plan(splits=1, fewest_blocks=1, workspace=None)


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
    programs = num_decodes * values.shape[1]
    most = max(_FEW_SPLITS, min(gpu.processors // programs, _MAX_SPLITS))
    splits = min(2 * gpu.processors // programs, most)
    if not splits:
        return UNSPLIT
    # A merge costs as much as several blocks, unless most of the GPU would stand idle without it.
    fewest_blocks = 1 if 5 * programs < gpu.processors else 8
    return Plan(splits, fewest_blocks, new_workspace(q, values, num_decodes, splits))


def new_workspace(q: Tensor, values: Tensor, num_decodes: int, splits: int) -> Workspace:
    shape = (num_decodes, q.shape[1], splits, part_width(values.shape[2]))
    return Workspace(q.new_empty(shape, dtype=torch.float32), Counters.of(q.device).decode)


@triton.jit
def blocks_of_split(
    first_position: tl.tensor,
    num_rows: tl.tensor,
    fewest_blocks: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> Split:
    """This program's part of the context: all of it, unless that IS_SPLIT."""
    oldest = oldest_seen(first_position, SHAPE)
    begin, end = oldest // BLOCK_N, tl.cdiv(first_position + num_rows, BLOCK_N)
    num_used = 1
    if IS_SPLIT:
        blocks_each = tl.maximum(tl.cdiv(end - begin, tl.num_programs(1)), fewest_blocks)
        num_used = tl.cdiv(end - begin, blocks_each)
        begin += tl.program_id(1) * blocks_each
        end = tl.minimum(end, begin + blocks_each)
    return Split(oldest, begin, end, num_used)


@triton.constexpr_function
def part_width(value_dim: int) -> int:
    """A split's result for one head is followed by its softmax's sums, padded to 16 bytes."""
    return value_dim + 4


@triton.jit
def merge(
    out: tl.tensor, parts: tl.tensor, used_splits: tl.tensor, GROUP: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Merge the splits of a group of heads, each weighted by its softmax's denominator.

    Several splits are loaded at once, each into a tile of its own: to sum over an axis of splits,
    threads would have to wait for each other in every round.
    """
    BLOCK_H: tl.constexpr = triton.next_power_of_2(GROUP)
    BLOCK_V: tl.constexpr = triton.next_power_of_2(DIM)
    AT_ONCE: tl.constexpr = min(max(4096 // (BLOCK_H * BLOCK_V), 1), 8)
    h = tl.arange(0, BLOCK_H)[:, None]
    e = tl.arange(0, BLOCK_V)[None, :]
    total = tl.zeros((BLOCK_H, BLOCK_V), tl.float32)
    lse_max = tl.full((BLOCK_H, 1), -1e30, tl.float32)
    weight_sum = tl.zeros((BLOCK_H, 1), tl.float32)
    for first in range(0, used_splits, AT_ONCE):
        lses, partials = (), ()
        for step in tl.static_range(AT_ONCE):
            own = parts + (h * tl.num_programs(1) + first + step) * part_width(DIM)
            exists = (h < GROUP) & (first + step < used_splits)
            lse = tl.load(own + DIM, exists, float("-inf"), cache_modifier=".cg")
            partial = tl.load(own + e, exists & (e < DIM), 0.0, cache_modifier=".cg")
            lses += (lse,)  # type: ignore[assignment]
            partials += (partial,)  # type: ignore[assignment]
        new_max = lse_max
        for step in tl.static_range(AT_ONCE):
            new_max = tl.maximum(new_max, lses[step])
        decay = tl.exp2(lse_max - new_max)
        total *= decay
        weight_sum *= decay
        for step in tl.static_range(AT_ONCE):
            weight = tl.exp2(lses[step] - new_max)
            total += partials[step] * weight
            weight_sum += weight
        lse_max = new_max
    result = (total / weight_sum).to(out.dtype.element_ty)
    tl.store(out + h * DIM + e, result, (h < GROUP) & (e < DIM))
