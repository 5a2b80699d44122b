"""Shrink: h = scale * x A^T for each tile that a block of rows uses."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from ..layout import MAX_SLICES, Routes
from . import gpu as gpus
from .blocks import expert_rows, load_spans, pick, span_union
from .tuning import ShrinkConfig

_T = TypeVar("_T")
_WARPS = 4


@triton.jit(do_not_specialize=["rows", "capacity", "slices"])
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
    EXPERTS: tl.constexpr,
    ROWS_PER_X: tl.constexpr,
    ROWS_PER_SPAN: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SHARES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one slice and block of rows, and every LANES-th tile that they use.

    With several SHARES, each warp takes its own part of every step along K.
    """
    program = tl.program_id(0)
    part, lane, block = program % slices, program // slices % LANES, program // slices // LANES
    r, k = tl.arange(0, 16), tl.arange(0, BLOCK_K // SHARES)
    skipped = tl.arange(0, SHARES)[:, None, None] * (BLOCK_K // SHARES) if SHARES > 1 else 0
    x_k, a_k = skipped + k[None, :], skipped + k[:, None]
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
    table = pick(part, tables)
    x_rows = x + (m // ROWS_PER_X)[:, None].to(tl.int64) * inputs + x_k
    h_rows = h + (part * rows + m[:, None]).to(tl.int64) * width + r[None, :]

    for tile in range(begin + lane, end, LANES):
        start = tl.multiple_of(tl.load(table + tile * table_stride), 16)
        owns = (first <= tile) & (tile < last)
        needed = start >= 0
        if order is not None:
            needed &= tl.max(owns.to(tl.int32)) > 0
        if needed:
            a_rows = a + start + r[None, :] * inputs + a_k
            total = tl.zeros((SHARES, BLOCK_M, 16) if SHARES > 1 else (BLOCK_M, 16), tl.float32)
            for done in range(0, inputs, BLOCK_K):
                x_block = tl.load(x_rows + done, owns[:, None] & (x_k < inputs - done), 0.0)
                a_block = tl.load(a_rows + done, a_k < inputs - done, 0.0)
                total = tl.dot(x_block, a_block, total, input_precision="ieee")
            if SHARES > 1:
                total = tl.sum(total, 0)
            total *= tl.load(scales + tile)
            columns = (tile - first)[:, None] * 16
            tl.store(h_rows + columns, total.to(h.dtype.element_ty), owns[:, None])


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
    blocks = routes.most_blocks(config.block_m) if routes else triton.cdiv(rows, config.block_m)
    # Few rows cannot be shared out, and one long chain of products would wait on tensor cores
    # that the GEMM beside it keeps busy.
    shares = _WARPS if config.block_m == 16 else 1
    gpus.launch(
        shrink_kernel, (blocks * config.lanes * slices,), gpu,
        tiles.h, x, tiles.a, padded(tiles.tables), tiles.spans, tiles.scales,
        *(routes or (None, None)),
        rows, inputs, width, len(tiles.scales), tiles.table_stride, slices,
        EXPERTS=routes.experts if routes else 0,
        ROWS_PER_X=rows // len(x) if routes else 1,
        ROWS_PER_SPAN=rows // len(tiles.spans) if routes else 1,
        LANES=config.lanes, BLOCK_M=config.block_m, BLOCK_K=config.block_k, SHARES=shares,
        num_stages=config.stages, num_warps=_WARPS,
    )  # fmt: skip
