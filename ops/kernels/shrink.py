"""Shrink: h = scale * x A^T for each tile that a block of rows uses."""

import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import Routes
from .blocks import expert_rows, load_spans, pick, span_union
from .columns import a_column
from .gpu import Gpu, launch
from .operands import LoRAOperands, pad_slices
from .tuning import ShrinkConfig

_WARPS = 4


@triton.jit(do_not_specialize=["rows", "num_tiles", "slices"])
def shrink_kernel(
    h: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    tile_tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    num_tiles: tl.tensor,
    table_stride: tl.tensor,
    slices: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS_PER_X: tl.constexpr,
    ROWS_PER_SPAN: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Shrink one block of rows for one slice, with every LANES-th tile that the rows use.

    With SPLIT_K above 1, each warp takes its own part of every step along K.
    """
    TILE_RANK: tl.constexpr = layout.TILE_RANK
    program = tl.program_id(0)
    slice_id = program % slices
    lane = program // slices % LANES
    block = program // slices // LANES
    r, k = tl.arange(0, TILE_RANK), tl.arange(0, BLOCK_K // SPLIT_K)
    split_start = tl.arange(0, SPLIT_K)[:, None, None] * (BLOCK_K // SPLIT_K) if SPLIT_K > 1 else 0
    x_k, a_k = split_start + k[None, :], split_start + k[:, None]
    if DEPENDENT:
        # In this order: the linear behind us reads x without a wait of its own.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if order is None:
        m = block * BLOCK_M + tl.arange(0, BLOCK_M)
        m_mask = m < rows
    else:
        m, m_mask, expert = expert_rows(block, order, offsets, EXPERTS, BLOCK_M)
        a += expert.to(tl.int64) * TILE_RANK * inputs
    first_tile, end_tile = load_spans(spans, m // ROWS_PER_SPAN, m_mask, num_tiles, width)
    begin, end = span_union(first_tile, end_tile, num_tiles)
    table = pick(slice_id, tile_tables)
    x_rows = x + (m // ROWS_PER_X)[:, None].to(tl.int64) * inputs + x_k
    h_rows = h + (slice_id * rows + m[:, None]).to(tl.int64) * width + r[None, :]

    for tile in range(begin + lane, end, LANES):
        start = tl.multiple_of(tl.load(a_column(table + tile * table_stride)), 16)
        uses = (first_tile <= tile) & (tile < end_tile)
        needed = start >= 0
        if order is not None:
            needed &= tl.max(uses.to(tl.int32)) > 0
        if needed:
            a_rows = a + start + r[None, :] * inputs + a_k
            if SPLIT_K > 1:
                total = tl.zeros((SPLIT_K, BLOCK_M, TILE_RANK), tl.float32)
            else:
                total = tl.zeros((BLOCK_M, TILE_RANK), tl.float32)
            for k0 in range(0, inputs, BLOCK_K):
                x_block = tl.load(x_rows + k0, uses[:, None] & (x_k < inputs - k0), 0.0)
                a_block = tl.load(a_rows + k0, a_k < inputs - k0, 0.0)
                total = tl.dot(x_block, a_block, total, input_precision="ieee")
            if SPLIT_K > 1:
                total = tl.sum(total, 0)
            total *= tl.load(scales + tile)
            columns = (tile - first_tile)[:, None] * TILE_RANK
            tl.store(h_rows + columns, total.to(h.dtype.element_ty), uses[:, None])


def shrink(
    gpu: Gpu, config: ShrinkConfig, x: Tensor, lora: LoRAOperands, routes: Routes | None = None
) -> None:
    """Fill the columns of `lora.h` that each row uses. With `routes`, rows are routed pairs."""
    slices, rows, width = lora.h.shape
    blocks = routes.most_blocks(config.block_m) if routes else triton.cdiv(rows, config.block_m)
    split_k = _WARPS if config.splits_k else 1
    order, offsets = routes or (None, None)
    launch(
        shrink_kernel, (blocks * config.lanes * slices,), gpu,
        lora.h, x, lora.a, pad_slices(lora.tile_tables), lora.spans, lora.scales, order, offsets,
        rows, x.shape[1], width, len(lora.scales), lora.table_stride, slices,
        EXPERTS=routes.experts if routes else 0,
        ROWS_PER_X=rows // len(x) if routes else 1,
        ROWS_PER_SPAN=rows // len(lora.spans) if routes else 1,
        LANES=config.lanes, BLOCK_M=config.block_m, BLOCK_K=config.block_k, SPLIT_K=split_k,
        num_stages=config.stages, num_warps=_WARPS,
    )  # fmt: skip
