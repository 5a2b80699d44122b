"""Shrink: h = scale * x A^T for each tile that a block of rows uses."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import MAX_SLICES, Routes
from . import gpu as gpus
from .blocks import expert_rows, load_spans, pick, span_union
from .tuning import ShrinkConfig

_T = TypeVar("_T")
_MAX_SPLITS: Final = 8


@triton.jit(do_not_specialize=["rows", "capacity", "slices", "splits"])
def shrink_kernel(
    h: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    slices: tl.tensor,
    splits: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS_PER_X: tl.constexpr,
    ROWS_PER_SPAN: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one slice, split of K and block of rows, and every LANES-th tile they use.

    h is [splits, slices, rows, width].
    """
    program, planes = tl.program_id(0), splits * slices
    plane, lane, block = program % planes, program // planes % LANES, program // planes // LANES
    r, k = tl.arange(0, 16), tl.arange(0, BLOCK_K)
    if DEPENDENT:
        # In this order: the linear behind us reads x without a wait of its own.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if order is None:
        m = block * BLOCK_M + tl.arange(0, BLOCK_M)
        exists = m < rows
    else:
        m, exists, expert = expert_rows(block, order, offsets, EXPERTS, BLOCK_M)
        a += expert.to(tl.int64) * 16 * inputs
    first, last = load_spans(spans, m // ROWS_PER_SPAN, exists, capacity, width)
    begin, end = span_union(first, last, capacity)
    table = pick(plane % slices, tables)
    x_rows = x + (m // ROWS_PER_X)[:, None].to(tl.int64) * inputs + k[None, :]
    h_rows = h + (plane * rows + m[:, None]).to(tl.int64) * width + r[None, :]
    each = tl.cdiv(inputs, BLOCK_K * splits) * BLOCK_K
    skipped = plane // slices * each

    for tile in range(begin + lane, end, LANES):
        start = tl.multiple_of(tl.load(table + tile * table_stride), 16)
        owns = (first <= tile) & (tile < last)
        needed = start >= 0
        if order is not None:
            needed &= tl.max(owns.to(tl.int32)) > 0
        if needed:
            a_rows = a + start + r[None, :] * inputs + k[:, None]
            total = tl.zeros((BLOCK_M, 16), tl.float32)
            for done in range(skipped, tl.minimum(skipped + each, inputs), BLOCK_K):
                inside = k < inputs - done
                x_block = tl.load(x_rows + done, owns[:, None] & inside[None, :], 0.0)
                a_block = tl.load(a_rows + done, inside[:, None], 0.0)
                total = tl.dot(x_block, a_block, total, input_precision="ieee")
            total *= tl.load(scales + tile)
            columns = (tile - first)[:, None] * 16
            tl.store(h_rows + columns, total.to(h.dtype.element_ty), owns[:, None])


@triton.jit(do_not_specialize=["rows", "capacity", "slices", "splits"])
def sum_splits_kernel(
    h: tl.tensor,
    partials: tl.tensor,
    tables: tl.tuple,
    spans: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    slices: tl.tensor,
    splits: tl.tensor,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_S: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Adds up the splits in a fixed order, which atomics would not keep."""
    program = tl.program_id(0)
    part, lane, block = program % slices, program // slices % LANES, program // slices // LANES
    m, s = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_S)[:, None, None]
    if DEPENDENT:
        # We start only once the shrink has waited for x, so the linear behind us may start too.
        tl.extra.cuda.gdc_launch_dependents()
    first, last = load_spans(spans, m, m < rows, capacity, width)
    begin, end = span_union(first, last, capacity)
    cells = ((part * rows + m).to(tl.int64) * width - first * 16)[:, None] + tl.arange(0, 16)
    planes = partials + (s * slices * rows).to(tl.int64) * width
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
    for tile in range(begin + lane, end, LANES):
        live = tl.load(pick(part, tables) + tile * table_stride) >= 0
        owns = ((first <= tile) & (tile < last) & live)[:, None]
        parts = tl.load(planes + (cells + tile * 16)[None], owns[None] & (s < splits), 0.0)
        tl.store(h + cells + tile * 16, tl.sum(parts, 0).to(h.dtype.element_ty), owns)


def padded(items: Sequence[_T]) -> tuple[_T, ...]:
    """Kernels always take three slices, so that one build serves any number."""
    return (*items, *[items[0]] * (MAX_SLICES - len(items)))


class Tiles(NamedTuple):
    """`layout.LoRA`, with the buffer h, [slices, rows, width], between shrink and expand."""

    h: Tensor
    a: Tensor
    b: Tensor
    tables: Sequence[Tensor]
    spans: Tensor
    scales: Tensor

    @property
    def table_stride(self) -> int:
        strides = {table.stride() for table in self.tables}
        stride, inner = strides.pop()
        if strides or inner != 1:
            raise ValueError("a linear's tile tables must share a stride, with adjacent columns")
        return stride


def expand_arguments(tiles: Tiles | None) -> dict[str, Any]:
    """What a GEMM kernel takes for `blocks.add_lora`."""
    if tiles is None:
        pointers = dict.fromkeys(("h", "b", "tables", "spans", "scales"))
        return pointers | dict.fromkeys(
            ("width", "capacity", "table_stride", "b_stride", "VECTORS"), 0
        )
    return {
        "h": tiles.h,
        "b": tiles.b,
        "tables": padded(tiles.tables),
        "spans": tiles.spans,
        "scales": tiles.scales,
        "width": tiles.h.shape[2],
        "capacity": len(tiles.scales),
        "table_stride": tiles.table_stride,
        "b_stride": tiles.b.shape[1],
        "VECTORS": tiles.tables[0].shape[1] > 2,
    }


def shrink(
    gpu: gpus.Gpu, config: ShrinkConfig, x: Tensor, tiles: Tiles, routes: Routes | None = None
) -> None:
    """Fill the columns of `tiles.h` that each row uses. With `routes`, rows are routed pairs."""
    (slices, rows, width), inputs = tiles.h.shape, x.shape[1]
    blocks, splits, partials = triton.cdiv(rows, config.block_m), 1, tiles.h
    if routes:
        blocks = routes.most_blocks(config.block_m)
    elif 0 < config.split_k < inputs:
        splits = min(triton.cdiv(inputs, config.split_k), _MAX_SPLITS)
        partials = x.new_empty(splits, slices, rows, width, dtype=torch.float32)
    tables, programs = padded(tiles.tables), blocks * config.lanes * slices
    sizes = (width, len(tiles.scales), tiles.table_stride, slices, splits)
    gpus.launch(
        shrink_kernel, (programs * splits,), gpu,
        partials, x, tiles.a, tables, tiles.spans, tiles.scales, *(routes or (None, None)),
        rows, inputs, *sizes,
        EXPERTS=routes.experts if routes else 0,
        ROWS_PER_X=rows // len(x) if routes else 1,
        ROWS_PER_SPAN=rows // len(tiles.spans) if routes else 1,
        LANES=config.lanes, BLOCK_M=config.block_m, BLOCK_K=config.block_k,
        num_stages=config.stages,
    )  # fmt: skip
    if splits > 1:
        gpus.launch(
            sum_splits_kernel, (programs,), gpu,
            tiles.h, partials, tables, tiles.spans, rows, *sizes,
            LANES=config.lanes, BLOCK_M=config.block_m, BLOCK_S=_MAX_SPLITS, num_warps=2,
        )  # fmt: skip
