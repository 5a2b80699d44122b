"""Lets several programs share one block of a result, each with its own part of the inputs.

The last to arrive adds the parts up in a fixed order, so results repeat.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .counters import MAX_COUNTERS, Counters


class Workspace(NamedTuple):
    """Where the programs of each block meet."""

    parts: Tensor
    """float32. A GEMM's is [blocks, parts, elements of a block]."""
    arrivals: Tensor
    """A counter for each block."""

    @classmethod
    def allocate(cls, device: torch.device, blocks: int, parts: int, size: int) -> "Workspace":
        """A GEMM's."""
        assert blocks <= MAX_COUNTERS
        own = torch.empty(blocks, parts, size, dtype=torch.float32, device=device)
        return cls(own, Counters.of(device).gemm)


@triton.jit
def part_of_k(
    inputs: tl.tensor, part: tl.tensor, BLOCK_K: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """Where a part starts and stops along K."""
    if PARTS == 1:
        start, stop = 0, inputs
    else:
        length = tl.cdiv(inputs, BLOCK_K * PARTS) * BLOCK_K
        start, stop = part * length, tl.minimum(part * length + length, inputs)
    return start, stop


@triton.jit
def is_last_to_arrive(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Publish this program's stores. The last may read them all, past the L1 cache."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1) == parts - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def _elements(total: tl.tensor) -> tl.tensor:
    rows, columns = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
    return rows[:, None] * total.shape[1] + columns[None, :]


@triton.jit
def arrive(
    total: tl.tensor, workspace: Workspace, block: tl.tensor, part: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Leave a part's sum in the workspace. Returns whether all the block's parts are now there."""
    tl.store(workspace.parts + (block * PARTS + part) * total.numel + _elements(total), total)
    return is_last_to_arrive(workspace.arrivals + block, PARTS)


@triton.jit
def add_parts(
    total: tl.tensor, workspace: Workspace, block: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """The sum of a block's parts, for the last of them to arrive."""
    first = workspace.parts + block * PARTS * total.numel + _elements(total)
    result = tl.load(first, cache_modifier=".cg")
    for part in tl.static_range(1, PARTS):
        result += tl.load(first + part * total.numel, cache_modifier=".cg")
    return result
