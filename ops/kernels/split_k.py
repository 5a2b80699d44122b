"""Lets several programs share one block of a GEMM, each with its own part of K.

The last to arrive adds the parts up in a fixed order, so results repeat.
"""

import functools
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCKS: Final = 2**12
"""So many blocks fill any GPU without a split."""


class Workspace(NamedTuple):
    """Where the programs of each block meet."""

    parts: Tensor
    """float32 [blocks, parts, elements of a block]."""
    arrivals: Tensor
    """int32 [blocks]. It holds zeros between launches."""

    @classmethod
    def allocate(cls, device: torch.device, blocks: int, parts: int, size: int) -> "Workspace":
        assert blocks <= MAX_BLOCKS
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        own = torch.empty(blocks, parts, size, dtype=torch.float32, device=device)
        return cls(own, _arrivals(device, stream))


@functools.cache
def _arrivals(device: torch.device, stream: int) -> Tensor:
    """One for each stream, since launches on two streams may overlap."""
    return torch.zeros(MAX_BLOCKS, dtype=torch.int32, device=device)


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
def _elements(total: tl.tensor) -> tl.tensor:
    rows, columns = tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
    return rows[:, None] * total.shape[1] + columns[None, :]


@triton.jit
def arrive(
    total: tl.tensor, workspace: Workspace, block: tl.tensor, part: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Leave a part's sum in the workspace. Returns whether all the block's parts are now there."""
    start = (block * PARTS + part) * total.numel
    tl.store(workspace.parts + start + _elements(total), total)
    tl.debug_barrier()
    return tl.atomic_add(workspace.arrivals + block, 1) == PARTS - 1


@triton.jit
def add_parts(
    total: tl.tensor, workspace: Workspace, block: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """The sum of a block's parts, for the last of them to arrive."""
    first = workspace.parts + block * PARTS * total.numel + _elements(total)
    result = tl.load(first, cache_modifier=".cg")
    for part in tl.static_range(1, PARTS):
        result += tl.load(first + part * total.numel, cache_modifier=".cg")
    tl.store(workspace.arrivals + block, 0)
    return result
