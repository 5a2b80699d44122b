"""Paged attention: one online-softmax kernel for prefill and decode, on any GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..invariance import is_batch_invariant
from ..layout import LOG2_E, SEGMENT_TOKENS, Softmax
from . import split_kv, strands
from .columns import load_segment
from .context import Context, Shape, context_of, load_cached, slot_of
from .gpu import Gpu, launch, next_power_of_2
from .hopper import attention as hopper
from .online_softmax import attend_blocks, normalize, nothing_seen
from .split_k import Workspace, is_last_to_arrive
from .split_kv import Split, blocks_of_split, merge, part_width
from .two_way import two_way_kernel

_HOPPER_SHARED_MEMORY = 227 * 1024
_TWO_WAY_PROGRAMS = 16
"""For each head of a span, whose length only the device knows."""


@triton.jit
def _as_float16(query: tl.tensor) -> tl.tuple:
    """bfloat16 rows in float16, each over a power of two that brings it in range; those powers."""
    query = query.to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(query), 1, keep_dims=True), 1e-30)
    power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (query * (1 / power)).to(tl.float16), power


@triton.jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def _rows_before_non_finite(
    context: Context,
    first_position: tl.tensor,
    num_rows: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tl.tensor:
    """How many rows come before the first whose own value is not finite; 0 if there is none."""
    e = tl.arange(0, BLOCK_V)
    count = num_rows
    for row in range(num_rows):
        slot = slot_of(context, first_position + row, SHAPE)
        features = context.value_cache + slot * SHAPE.value_stride + e
        value = load_cached(features, e < SHAPE.value_dim, tl.float32)
        count = tl.min(tl.where(_is_finite(value), count, tl.minimum(count, row)))
    return count % num_rows


@triton.jit
def _attend_rows(
    out: tl.tensor,
    workspace: Workspace,
    q: tl.tensor,
    context: Context,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    scale: tl.tensor,
    segment: tl.tensor,
    grid_head: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    first_position: tl.tensor,
    blocks: Split,
    must_wait: tl.tensor,
    SHAPE: tl.constexpr,
    DECODE: tl.constexpr,
    STRANDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tl.tensor:
    """Attend for one program's rows, and store the result. Returns whether it is finite."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    m, d, e = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    if DECODE:
        GROUP: tl.constexpr = SHAPE.heads // SHAPE.kv_heads
        token = m * 0
        head = grid_head * GROUP + m
        valid = m < GROUP
    else:
        token = m
        head = m * 0 + grid_head
        valid = m < num_rows
    length = first_position + num_rows
    head_rows = (first_row + token).to(tl.int64) * SHAPE.heads + head
    mask = valid[:, None] & (d < SHAPE.key_dim)[None, :]
    oldest, begin, end, used_splits = blocks
    if must_wait:
        tl.extra.cuda.gdc_wait()
    query = tl.load(q + head_rows[:, None] * SHAPE.key_dim + d[None, :], mask, 0.0)
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
        if query.dtype == tl.bfloat16:
            # e4m3 widens to float16 far more cheaply, so the few queries change type instead.
            query, power = _as_float16(query)
            scale = scale * power
    positions = first_position + token
    # Every row sees the blocks before its first token whole, so those need no mask.
    ALL_MASKED: tl.constexpr = DECODE or SHAPE.window > 0
    first_masked = begin if ALL_MASKED else first_position // BLOCK_N
    is_whole = workspace is None or used_splits == 1
    if STRANDS:
        state = strands.attend(
            nothing_seen(sinks, head, valid & is_whole, BLOCK_V), is_whole,
            query, positions, context, blocks, first_masked, length, scale,
            SHAPE, BLOCK_N, ALL_MASKED,
        )  # fmt: skip
    else:
        state = nothing_seen(sinks, head, valid & (split == 0) if DECODE else valid, BLOCK_V)
        if not ALL_MASKED:
            state = attend_blocks(
                state, query, positions, context, 0, first_masked, oldest, length, scale,
                SHAPE, BLOCK_N, MASKED=False,
            )  # fmt: skip
        state = attend_blocks(
            state, query, positions, context, first_masked, end, oldest, length, scale,
            SHAPE, BLOCK_N, MASKED=True,
        )  # fmt: skip

    total, row_max, row_sum = state
    result = normalize(state, kv_scales)
    mask = valid[:, None] & (e < SHAPE.value_dim)[None, :]
    if workspace is None or used_splits == 1:
        places = head_rows[:, None] * SHAPE.value_dim + e[None, :]
        tl.store(out + places, result.to(out.dtype.element_ty), mask)
    else:
        WIDTH: tl.constexpr = part_width(SHAPE.value_dim)
        parts = workspace.parts + (segment * SHAPE.heads + grid_head * GROUP) * splits * WIDTH
        own = parts + (m * splits + split) * WIDTH
        if STRANDS:
            strands.store(own, state, valid, SHAPE.value_dim)
        else:
            tl.store(own[:, None] + e[None, :], result, mask)
            tl.store(own + SHAPE.value_dim, row_max + tl.log2(tl.maximum(row_sum, 1e-30)), valid)
        if is_last_to_arrive(workspace.arrivals + tl.program_id(0), used_splits):
            first_head = grid_head * GROUP
            out += (first_row.to(tl.int64) * SHAPE.heads + first_head) * SHAPE.value_dim
            if STRANDS:
                strands.merge(
                    out, parts, sinks, first_head, kv_scales, blocks,
                    GROUP, SHAPE.value_dim, BLOCK_N,
                )  # fmt: skip
            else:
                merge(out, parts, used_splits, GROUP, SHAPE.value_dim)
    return _is_finite(tl.sum(total))


@triton.jit(do_not_specialize=["group", "follows_prefill", "fewest_blocks"])
def attention_kernel(
    out: tl.tensor,
    workspace: Workspace,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    segments: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    follows_prefill: tl.tensor,
    fewest_blocks: tl.tensor,
    SHAPE: tl.constexpr,
    DECODE: tl.constexpr,
    STRANDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Attention for a table of segments. The grid is (heads x segments, splits).

    In prefill, a program's rows are tokens of one query head, and splits divide the segment.
    In decode, its rows are the query heads that share one KV head, and splits divide the context;
    each split leaves its result in the `workspace`, and the last to arrive merges them. With
    STRANDS, both read the context as `strands` says, and a split is a strand.

    A decode that `follows_prefill` runs beside it, since that one has waited for the same inputs
    and writes other rows. One program waits at its end, to stand for both.
    """
    if DEPENDENT:
        if not DECODE:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    GRID_HEADS: tl.constexpr = SHAPE.kv_heads if DECODE else SHAPE.heads
    # A request's later segments see more tokens, so they start first.
    segment = (tl.num_programs(0) - 1 - tl.program_id(0)) // GRID_HEADS
    grid_head = tl.program_id(0) % GRID_HEADS
    kv_head = grid_head // (GRID_HEADS // SHAPE.kv_heads)
    first_row, num_rows, first_position, first_page = load_segment(segments, segment)
    context = context_of(keys, values, pages, kv_head, first_page, group, SHAPE)
    if not DECODE:
        first_token = tl.program_id(1) * BLOCK_M
        first_row += first_token
        first_position += first_token
        num_rows = tl.minimum(num_rows - first_token, BLOCK_M)
    IS_SPLIT: tl.constexpr = DECODE and not STRANDS
    blocks = blocks_of_split(first_position, num_rows, fewest_blocks, SHAPE, BLOCK_N, IS_SPLIT)
    if STRANDS and workspace is not None:
        blocks = strands.split(blocks, BLOCK_N)
    if num_rows > 0 and blocks.begin < blocks.end:
        is_finite = _attend_rows(
            out, workspace, q, context, sinks, kv_scales, scale,
            segment, grid_head, first_row, num_rows, first_position, blocks,
            DEPENDENT and DECODE and follows_prefill == 0,
            SHAPE, DECODE, STRANDS, BLOCK_M, BLOCK_N, BLOCK_D, BLOCK_V,
        )  # fmt: skip
        if not DECODE and not is_finite:
            # A row's NaN reaches the rows before it, as 0 x NaN. They attend again, alone, and in
            # the smallest blocks, so that this rare path takes few of the kernel's registers.
            # Other blocks would round differently, so with strands they stay as they are.
            AGAIN_M: tl.constexpr = BLOCK_M if STRANDS else 16
            AGAIN_N: tl.constexpr = BLOCK_N if STRANDS else 16
            num_again = _rows_before_non_finite(context, first_position, num_rows, SHAPE, BLOCK_V)
            tl.debug_barrier()  # other threads have stored these rows
            for done in range(0, num_again, AGAIN_M):
                position, count = first_position + done, tl.minimum(num_again - done, AGAIN_M)
                again = blocks_of_split(position, count, 1, SHAPE, AGAIN_N, IS_SPLIT=False)
                _attend_rows(
                    out, None, q, context, sinks, kv_scales, scale, segment, grid_head,
                    first_row + done, count, position, again, False,
                    SHAPE, DECODE, STRANDS, AGAIN_M, AGAIN_N, BLOCK_D, BLOCK_V,
                )  # fmt: skip
    if DEPENDENT and tl.program_id(0) + tl.program_id(1) == 0:
        tl.extra.cuda.gdc_wait()


def _fit_blocks(gpu: Gpu, row_bytes: int, rows: int) -> dict[str, int]:
    """The largest blocks and deepest pipeline, up to the tuned ones, that shared memory holds."""
    for block_m, block_n, stages in (
        (rows, 64, 3),
        (rows, 64, 2),
        (min(rows, 64), 32, 2),
        (min(rows, 32), 16, 1),
    ):
        if (2 * block_m + 2 * block_n * stages) * row_bytes <= gpu.shared_memory:
            break
    warps = 8 if block_m > 64 else 4
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_stages": stages, "num_warps": warps}


def _prefill_blocks(gpu: Gpu, row_bytes: int, dtype: torch.dtype) -> dict[str, int]:
    """Prefill's blocks, as tuned on an H100, for heads of this size."""
    if dtype == torch.float32:  # without tensor cores, it needs more registers
        return _fit_blocks(gpu, row_bytes, 32)
    if row_bytes > 256 and gpu.shared_memory >= _HOPPER_SHARED_MEMORY:
        # Past 128 features a head, the accumulator needs the registers of eight warps.
        rows = 128 if row_bytes <= 512 else 64
        return {"BLOCK_M": rows, "BLOCK_N": rows // 2, "num_stages": 2, "num_warps": 8}
    # Two programs of 64 rows share a processor, so one's softmax hides behind the other's products.
    return _fit_blocks(gpu, row_bytes, 64)


def _decode_blocks(gpu: Gpu, row_bytes: int, rows: int, *, are_few: bool) -> dict[str, int]:
    """Decode's blocks. The fewer the programs, the more blocks each needs to have under way."""
    blocks = _fit_blocks(gpu, row_bytes, rows) | {"BLOCK_M": rows}
    if blocks["num_stages"] == 3:
        num_under_way = 2 if are_few else 1
        # One more, if that still lets two of a few programs share a processor, or three of many.
        bytes_each = (num_under_way + 1) * 2 * blocks["BLOCK_N"] * row_bytes
        if (2 if are_few else 3) * bytes_each <= gpu.shared_memory:
            num_under_way += 1
        blocks["num_stages"] = 2 * num_under_way + 1  # a block's page number takes a stage too
    return blocks


def _strand_blocks(gpu: Gpu, row_bytes: int, rows: int, prefills: dict[str, int]) -> dict[str, int]:
    """The blocks of prefill and decode alike, since their shape decides how a row is summed."""
    blocks = prefills | {"BLOCK_M": max(prefills["BLOCK_M"], rows)}
    # Each stretch fills the pipeline anew. So deepen it, if two programs still share a processor.
    if 2 * (blocks["BLOCK_M"] + 3 * 2 * blocks["BLOCK_N"]) * row_bytes <= gpu.shared_memory:
        blocks["num_stages"] = 5
    return blocks


def attend(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    softmax: Softmax,
    group: int = 0,
    kv_scales: Tensor | None = None,
    two_way: Tensor | None = None,
) -> None:
    """The GPU path of `paged_attention`."""
    if not all(t.is_contiguous() for t in (out, q, keys[0], values[0], pages, decodes, prefills)):
        raise ValueError("paged_attention takes contiguous tensors")
    gpu = Gpu.of(q.device)
    _, heads, dim = q.shape
    _, kv_heads, value_dim = values.shape
    block_d, block_v = (max(16, next_power_of_2(size)) for size in (dim, value_dim))
    row_bytes = (block_d + block_v) // 2 * q.element_size()
    shape = Shape(
        heads, kv_heads, dim, value_dim, keys.stride(0), values.stride(0), pages.shape[1],
        softmax.window, softmax.softcap * LOG2_E,
    )  # fmt: skip
    constants = {"SHAPE": shape, "BLOCK_D": block_d, "BLOCK_V": block_v}
    scale = softmax.scale * LOG2_E
    has_strands = is_batch_invariant()
    rows = max(16, next_power_of_2(heads // kv_heads))
    blocks = _prefill_blocks(gpu, row_bytes, q.dtype)
    if has_strands:
        blocks = _strand_blocks(gpu, row_bytes, rows, blocks)

    if len(prefills) and not has_strands and hopper.takes(gpu, q, keys, values):
        hopper.attend(
            gpu, out, q, keys, values, pages, prefills, softmax.sinks, scale, group, shape
        )
    elif len(prefills):
        launch(
            attention_kernel, (len(prefills) * heads, SEGMENT_TOKENS // blocks["BLOCK_M"]), gpu,
            out, None, q, keys, values, pages, prefills, softmax.sinks, kv_scales, scale, group,
            0, 1, DECODE=False, STRANDS=has_strands, **constants, **blocks,
        )  # fmt: skip
    if len(decodes):
        plan = strands.plan if has_strands else split_kv.plan
        splits, fewest_blocks, workspace = plan(gpu, q, values, len(decodes))
        if not has_strands:
            blocks = _decode_blocks(gpu, row_bytes, rows, are_few=workspace is not None)
        follows_prefill = min(len(prefills), 1)
        launch(
            attention_kernel, (len(decodes) * kv_heads, splits), gpu,
            out, workspace, q, keys, values, pages, decodes, softmax.sinks, kv_scales, scale, group,
            follows_prefill, fewest_blocks, DECODE=True, STRANDS=has_strands, **constants, **blocks,
        )  # fmt: skip
    if two_way is not None and len(two_way):
        launch(
            two_way_kernel, (len(two_way) * heads, _TWO_WAY_PROGRAMS), gpu,
            out, q, keys, values, pages, two_way, softmax.sinks, kv_scales, scale, group,
            **constants, **_prefill_blocks(gpu, row_bytes, q.dtype),
        )  # fmt: skip
