"""Shrink: h = scale * x A^T for each tile that a block of rows uses."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import LoRA, Routes
from .blocks import expert_rows, load_spans, pick
from .columns import a_column
from .counters import MAX_COUNTERS, Counters
from .gpu import Gpu, launch
from .handover import start_shrink
from .operands import LoRAOperands, pad_slices
from .split_k import Workspace, is_last_to_arrive, part_of_k
from .tuning import ShrinkConfig, Tuning

_WARPS = 4
_REGISTERS_BESIDE_GEMM = 128


class _Work(NamedTuple):
    """A band's items. Each is one of its blocks of rows, with a tile that the block uses."""

    num_items: tl.tensor
    first_items: tl.tensor
    """Where each block's items start."""
    begins: tl.tensor
    """Each block's first tile."""
    rows: tl.tuple
    """The band's rows, and each one's first and end tile."""


@triton.jit
def _list_work(
    m: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    num_tiles: tl.tensor,
    BAND: tl.constexpr,
) -> _Work:
    BLOCK_M: tl.constexpr = m.shape[0] // BAND
    is_adapted = first_tile < end_tile
    begins = tl.min(tl.where(is_adapted, first_tile, num_tiles).reshape(BAND, BLOCK_M), 1)
    ends = tl.max(tl.where(is_adapted, end_tile, 0).reshape(BAND, BLOCK_M), 1)
    counts = tl.maximum(ends - begins, 0)
    return _Work(tl.sum(counts), tl.cumsum(counts, 0) - counts, begins, (m, first_tile, end_tile))


@triton.jit
def _pick_work(
    item: tl.tensor,
    work: _Work,
    band: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    num_tiles: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """An item's tile, its rows, and each row's first and end tile."""
    BAND: tl.constexpr = work.begins.shape[0]
    if BAND == 1:
        tile = tl.sum(work.begins) + item
        m, first_tile, end_tile = work.rows
    else:
        block = tl.sum((work.first_items <= item).to(tl.int32)) - 1
        tiles = work.begins + item - work.first_items
        tile = tl.sum(tl.where(tl.arange(0, BAND) == block, tiles, 0))
        m = (band * BAND + block) * BLOCK_M + tl.arange(0, BLOCK_M)
        first_tile, end_tile = load_spans(spans, m, m < rows, num_tiles, width)
    return tile, m, first_tile, end_tile


@triton.jit
def _prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Start to bring the 32 bytes at each of these addresses into the L2 cache."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _places_in_h(
    m: tl.tensor,
    own_tile: tl.tensor,
    slice_id: tl.tensor,
    r: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """A row of h starts at the row's own first tile, from which `own_tile` counts."""
    h_rows = (slice_id[None, :] * rows + m[:, None]).to(tl.int64) * width
    return h_rows + own_tile[:, None] * layout.TILE_RANK + r[None, :]


@triton.jit(do_not_specialize=["rows", "num_tiles", "slices", "lanes", "reads_ahead"])
def shrink_kernel(
    h: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    tile_tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    workspace: Workspace,
    handover: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    num_tiles: tl.tensor,
    table_stride: tl.tensor,
    slices: tl.tensor,
    lanes: tl.tensor,
    reads_ahead: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS_PER_X: tl.constexpr,
    ROWS_PER_SPAN: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_S: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Shrink one lane's share of the items in a band of rows, for BLOCK_S slices.

    With SPLIT_K above 1, each warp takes its own part of every step along K. PARTS programs divide
    K between them too. The first program only tells the GEMM when x exists.
    """
    TILE_RANK: tl.constexpr = layout.TILE_RANK
    if DEPENDENT:
        start_shrink(handover)
    if tl.program_id(0) == 0:
        return
    group, part = (tl.program_id(0) - 1) // PARTS, (tl.program_id(0) - 1) % PARTS
    slice_groups = tl.cdiv(slices, BLOCK_S)
    lane = group // slice_groups % lanes
    band = group // slice_groups // lanes
    column = tl.arange(0, BLOCK_S * TILE_RANK)
    slice_id, r = group % slice_groups * BLOCK_S + column // TILE_RANK, column % TILE_RANK
    k = tl.arange(0, BLOCK_K // SPLIT_K)
    split_start = tl.arange(0, SPLIT_K)[:, None, None] * (BLOCK_K // SPLIT_K) if SPLIT_K > 1 else 0
    x_k, a_k = split_start + k[None, :], split_start + k[:, None]
    k_start, k_stop = part_of_k(inputs, part, BLOCK_K, PARTS)
    part_size = (slices * rows).to(tl.int64) * width
    if DEPENDENT and reads_ahead == 0:
        tl.extra.cuda.gdc_wait()
    if order is None:
        band_rows = band * BAND * BLOCK_M + tl.arange(0, BAND * BLOCK_M)
        m_mask = band_rows < rows
    else:
        band_rows, m_mask, expert = expert_rows(band, order, offsets, EXPERTS, BLOCK_M)
        a += expert.to(tl.int64) * TILE_RANK * inputs
    first_tiles, end_tiles = load_spans(spans, band_rows // ROWS_PER_SPAN, m_mask, num_tiles, width)
    work = _list_work(band_rows, first_tiles, end_tiles, num_tiles, BAND)

    for item in range(lane, work.num_items, lanes):
        tile, m, first_tile, end_tile = _pick_work(
            item, work, band, spans, rows, num_tiles, width, BLOCK_M
        )
        starts = [tl.load(a_column(table + tile * table_stride)) for table in tile_tables]
        start = tl.where(slice_id < slices, pick(slice_id, starts), -1)
        has_tile = (start >= 0)[None, :]
        a_starts = a + start // 16 * 16 + r * inputs
        uses = ((first_tile <= tile) & (tile < end_tile))[:, None]
        needed = tl.max(start) >= 0
        if order is not None:
            needed &= tl.max(uses.to(tl.int32)) > 0
        if needed:
            scale = tl.load(scales + tile)
            if DEPENDENT and reads_ahead != 0:
                if SPLIT_K > 1 and item == lane:
                    for p0 in range(k_start, k_stop, 512):
                        ahead = p0 + 32 * tl.arange(0, 16)[None, :]
                        _prefetch(a_starts[:, None] + ahead, ahead < k_stop)
                tl.extra.cuda.gdc_wait()
            x_rows = x + (m // ROWS_PER_X)[:, None].to(tl.int64) * inputs + x_k
            a_rows = a_starts[None, :] + a_k
            if SPLIT_K > 1:
                total = tl.zeros((SPLIT_K, BLOCK_M, BLOCK_S * TILE_RANK), tl.float32)
            else:
                total = tl.zeros((BLOCK_M, BLOCK_S * TILE_RANK), tl.float32)
            for k0 in range(k_start, k_stop, BLOCK_K):
                x_block = tl.load(x_rows + k0, uses & (x_k < inputs - k0), 0.0)
                a_block = tl.load(a_rows + k0, has_tile & (a_k < inputs - k0), 0.0)
                total = tl.dot(x_block, a_block, total, input_precision="ieee")
            if SPLIT_K > 1:
                total = tl.sum(total, 0)
            total *= scale
            places = _places_in_h(m, tile - first_tile, slice_id, r, rows, width)
            if PARTS == 1:
                tl.store(h + places, total.to(h.dtype.element_ty), uses & has_tile)
            else:
                tl.store(workspace.parts + part * part_size + places, total, uses & has_tile)

    if PARTS > 1 and lane < work.num_items:
        if DEPENDENT:  # even if none of its tiles was needed, since the counter may be in use
            tl.extra.cuda.gdc_wait()
        if is_last_to_arrive(workspace.arrivals + group, PARTS):
            # A tile that this slice lacks adds up to nonsense, which the expand does not read.
            for done in range(lane, work.num_items, lanes):
                own_tile, own_m, first, end = _pick_work(
                    done, work, band, spans, rows, num_tiles, width, BLOCK_M
                )
                is_used = ((first <= own_tile) & (own_tile < end))[:, None] & (slice_id < slices)
                own_places = _places_in_h(own_m, own_tile - first, slice_id, r, rows, width)
                whole = tl.zeros((BLOCK_M, BLOCK_S * TILE_RANK), tl.float32)
                for each in tl.static_range(PARTS):
                    parts = workspace.parts + each * part_size + own_places
                    whole += tl.load(parts, is_used, 0.0, cache_modifier=".cg")
                tl.store(h + own_places, whole.to(h.dtype.element_ty), is_used)


def shrink(
    gpu: Gpu,
    config: ShrinkConfig,
    x: Tensor,
    lora: LoRAOperands,
    routes: Routes | None = None,
    *,
    hands_over: bool = False,
    reads_ahead: bool = False,
) -> None:
    """Fill the columns of `lora.h` that each row uses. With `routes`, rows are routed pairs.

    If it `hands_over`, the next kernel must be a GEMM that calls `handover.wait_for_input`.
    With `reads_ahead`, no kernel that may still be running writes any operand but x.
    """
    slices, rows, width = lora.h.shape
    blocks = routes.most_blocks(config.block_m) if routes else triton.cdiv(rows, config.block_m)
    # Many rows are bound by reading x, which the slices then share.
    block_s = 1 if config.has_few_rows else triton.next_power_of_2(slices)
    band = 1 if routes else config.band
    groups = triton.cdiv(blocks, band) * config.lanes * triton.cdiv(slices, block_s)
    parts = config.parts if groups <= MAX_COUNTERS else 1
    counters = Counters.of(x.device)
    workspace = None
    if parts > 1:
        workspace = Workspace(
            x.new_empty(parts, *lora.h.shape, dtype=torch.float32), counters.shrink
        )
    split_k = _WARPS if config.splits_k else 1
    limits = {"maxnreg": _REGISTERS_BESIDE_GEMM} if hands_over and config.has_few_rows else {}
    order, offsets = routes or (None, None)
    launch(
        shrink_kernel, (1 + groups * parts,), gpu,
        lora.h, x, lora.a, pad_slices(lora.tile_tables), lora.spans, lora.scales, order, offsets,
        workspace, counters.handover if hands_over else None,
        rows, x.shape[1], width, len(lora.scales), lora.table_stride, slices, config.lanes,
        int(reads_ahead),
        EXPERTS=routes.experts if routes else 0,
        ROWS_PER_X=rows // len(x) if routes else 1,
        ROWS_PER_SPAN=rows // len(lora.spans) if routes else 1,
        BAND=band, BLOCK_M=config.block_m, BLOCK_K=config.block_k,
        SPLIT_K=split_k, BLOCK_S=block_s, PARTS=parts,
        num_stages=config.stages, num_warps=_WARPS, **limits,
    )  # fmt: skip


def shrink_for_gemm(
    gpu: Gpu,
    settings: Tuning,
    x: Tensor,
    lora: LoRA | None,
    routes: Routes | None = None,
    *,
    reads_ahead: bool,
) -> LoRAOperands | None:
    """Launch the shrink, if there are adapters. The GEMM of these settings must be next."""
    if lora is None:
        return None
    rows = len(routes.order if routes else x)
    operands = LoRAOperands.of(lora, x.new_empty(len(lora.tile_tables), rows, lora.width))
    hands_over = settings.adapted.hopper
    shrink(
        gpu, settings.shrink, x, operands, routes, hands_over=hands_over, reads_ahead=reads_ahead
    )
    return operands
