"""Batch-invariant attention: one order of sums for a row, in prefill, in decode, and however split.

A context is cut into *stretches* of equal length from position 0, and the stretches are dealt out
to a fixed number of *strands*. Each strand has a softmax of its own, and those are joined in order.
Tokens that a row does not see change no bit of its softmax, so its neighbours do not matter.

One program takes all of a row's strands in turn or, if decodes are few, each strand gets its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from .context import Context
from .gpu import Gpu
from .online_softmax import attend_blocks, normalize, nothing_seen
from .split_kv import UNSPLIT, Plan, Split, new_workspace, part_width

STRETCH_TOKENS = tl.constexpr(512)
NUM_STRANDS = tl.constexpr(16)


def plan(gpu: Gpu, q: Tensor, values: Tensor, num_decodes: int) -> Plan:
    """A program for each strand, unless one for each of the decodes' KV heads fills the GPU."""
    if num_decodes * values.shape[1] > gpu.processors:
        return UNSPLIT
    splits = NUM_STRANDS.value
    return Plan(splits, 1, new_workspace(q, values, num_decodes, splits))


@triton.jit
def _stretches(blocks: Split, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The range of stretches that a context's blocks lie in."""
    LENGTH: tl.constexpr = STRETCH_TOKENS // BLOCK_N
    return blocks.begin // LENGTH, tl.cdiv(blocks.end, LENGTH)


@triton.jit
def _first_stretch(strand: tl.tensor, begin: tl.tensor) -> tl.tensor:
    """A strand's first stretch from `begin` on."""
    return begin + (strand + NUM_STRANDS - begin % NUM_STRANDS) % NUM_STRANDS


@triton.jit
def split(blocks: Split, BLOCK_N: tl.constexpr) -> Split:
    """For a program that has one strand: its context's blocks, or none if its strand has none."""
    begin, end = _stretches(blocks, BLOCK_N)
    is_used = _first_stretch(tl.program_id(1), begin) < end
    num_used = tl.minimum(end - begin, NUM_STRANDS)
    return Split(blocks.oldest, blocks.begin, tl.where(is_used, blocks.end, 0), num_used)


@triton.jit
def _join(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    """The softmax over the tokens of both. If one has seen none, exactly the other."""
    first_total, first_max, first_sum = first
    second_total, second_max, second_sum = second
    row_max = tl.maximum(first_max, second_max)
    first_decay, second_decay = tl.exp2(first_max - row_max), tl.exp2(second_max - row_max)
    total = first_total * first_decay[:, None] + second_total * second_decay[:, None]
    return total, row_max, first_sum * first_decay + second_sum * second_decay


@triton.jit
def attend(
    joined: tl.tuple,
    takes_all: tl.tensor,
    query: tl.tensor,
    positions: tl.tensor,
    context: Context,
    blocks: Split,
    first_masked: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALL_MASKED: tl.constexpr,
) -> tl.tuple:
    """Join to a softmax each strand of the context or, unless it `takes_all`, the program's own."""
    LENGTH: tl.constexpr = STRETCH_TOKENS // BLOCK_N
    begin, end = _stretches(blocks, BLOCK_N)
    first_strand = tl.where(takes_all, 0, tl.program_id(1))
    for strand in range(
        first_strand, tl.where(takes_all, tl.minimum(end, NUM_STRANDS), first_strand + 1)
    ):
        if _first_stretch(strand, begin) < end:
            state = nothing_seen(None, positions, False, joined[0].shape[1])
            for stretch in range(_first_stretch(strand, begin), end, NUM_STRANDS):
                start = tl.maximum(stretch * LENGTH, blocks.begin)
                stop = tl.minimum(stretch * LENGTH + LENGTH, blocks.end)
                if not ALL_MASKED:
                    middle = tl.minimum(tl.maximum(first_masked, start), stop)
                    state = attend_blocks(
                        state, query, positions, context, start, middle, blocks.oldest, length,
                        scale, SHAPE, BLOCK_N, MASKED=False,
                    )  # fmt: skip
                    start = middle
                state = attend_blocks(
                    state, query, positions, context, start, stop, blocks.oldest, length,
                    scale, SHAPE, BLOCK_N, MASKED=True,
                )  # fmt: skip
            joined = _join(joined, state)
    return joined


@triton.jit
def store(parts: tl.tensor, state: tl.tuple, is_head: tl.tensor, DIM: tl.constexpr) -> None:
    """Leave a strand's softmax for `merge`. `parts` has a pointer for each row."""
    total, row_max, row_sum = state
    e = tl.arange(0, total.shape[1])[None, :]
    tl.store(parts[:, None] + e, total, is_head[:, None] & (e < DIM))
    tl.store(parts + DIM, row_max, is_head)
    tl.store(parts + DIM + 1, row_sum, is_head)


@triton.jit
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    sinks: tl.tensor,
    first_head: tl.tensor,
    kv_scales: tl.tensor,
    blocks: Split,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Join the strands that the programs of a group of heads have left, and store the result."""
    BLOCK_V: tl.constexpr = triton.next_power_of_2(DIM)
    h = tl.arange(0, triton.next_power_of_2(GROUP))
    e = tl.arange(0, BLOCK_V)[None, :]
    begin, end = _stretches(blocks, BLOCK_N)
    joined = nothing_seen(sinks, first_head + h, h < GROUP, BLOCK_V)
    for strand in tl.static_range(NUM_STRANDS):
        own = parts + (h * NUM_STRANDS + strand) * part_width(DIM)
        exists = (h < GROUP) & (_first_stretch(strand, begin) < end)
        total = tl.load(own[:, None] + e, exists[:, None] & (e < DIM), 0.0, cache_modifier=".cg")
        row_max = tl.load(own + DIM, exists, -1e30, cache_modifier=".cg")
        row_sum = tl.load(own + DIM + 1, exists, 0.0, cache_modifier=".cg")
        joined = _join(joined, (total, row_max, row_sum))
    result = normalize(joined, kv_scales).to(out.dtype.element_ty)
    tl.store(out + h[:, None] * DIM + e, result, (h < GROUP)[:, None] & (e < DIM))
