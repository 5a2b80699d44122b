"""Device functions for the GEMM kernels: finding a block's rows and tiles, and adding LoRA."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import layout
from .columns import b_column, bias_column, gain_column

LOOKUP_TILES = tl.constexpr(32)
"""Tiles in one lookup, which reads their entries in the table: one for each thread of a warp."""


class OutputBlock(NamedTuple):
    """The block of a GEMM's output that LoRA is added to."""

    first_tile: tl.tensor
    end_tile: tl.tensor
    """Each row uses the tiles first_tile <= t < end_tile."""
    n: tl.tensor
    """For each column, its row of B."""
    n_mask: tl.tensor
    """Which of the columns exist."""


class TileStorage(NamedTuple):
    """Where the expand finds a step's tiles. It is the same for every slice and block."""

    b: tl.tensor
    b_stride: tl.tensor
    scales: tl.tensor
    num_tiles: tl.tensor
    table_stride: tl.tensor


@triton.jit
def pick(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """options[index], for one of three options chosen at run time."""
    return tl.where(index == 0, options[0], tl.where(index == 1, options[1], options[2]))


@triton.jit
def pick_descriptor(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """`pick`, by branching: `tl.where` takes no descriptors, and AMD's compiler no such branch."""
    if index == 0:
        chosen = options[0]
    elif index == 1:
        chosen = options[1]
    else:
        chosen = options[2]
    return chosen


@triton.jit
def own_tasks(num_tasks: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tuple:
    """The start, stop and step of a program's tasks.

    A loop that is known to turn once is compiled away, with the registers and the shared memory
    that it would hold for its next turn.
    """
    first = tl.program_id(0)
    if PERSISTENT:
        stop, step = num_tasks, tl.num_programs(0)
    else:
        stop, step = first + 1, 1
    return first, stop, step


@triton.jit
def expert_rows(
    block: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A block's routed pairs, the mask of those that exist, and their expert.

    Each expert's pairs start a new block. Past the last block, the expert is EXPERTS or more.
    """
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = tl.load(offsets + e, e < EXPERTS, 0)
    stops = tl.load(offsets + e + 1, e < EXPERTS, 0)
    blocks = tl.cdiv(stops - starts, BLOCK_M)
    ends = tl.cumsum(blocks, 0)
    expert = tl.sum((ends <= block).to(tl.int32))
    start = tl.sum(tl.where(e == expert, starts + (block - ends + blocks) * BLOCK_M, 0))
    at = start + tl.arange(0, BLOCK_M)
    m_mask = at < tl.sum(tl.where(e == expert, stops, 0))
    return tl.load(order + at, m_mask, 0), m_mask, expert


@triton.jit
def load_spans(
    spans: tl.tensor, m: tl.tensor, m_mask: tl.tensor, num_tiles: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """Each row's span, cut to what the tile table and h can hold."""
    first_tile = tl.maximum(tl.load(spans + 2 * m, m_mask, 0), 0)
    end_tile = tl.load(spans + 2 * m + 1, m_mask, 0)
    end_tile = tl.minimum(end_tile, num_tiles)
    return first_tile, tl.minimum(end_tile, first_tile + width // layout.TILE_RANK)


@triton.jit
def span_union(first_tile: tl.tensor, end_tile: tl.tensor, num_tiles: tl.tensor) -> tl.tuple:
    """The smallest range of tiles that covers every row's span."""
    used = first_tile < end_tile
    return tl.min(tl.where(used, first_tile, num_tiles)), tl.max(tl.where(used, end_tile, 0))


@triton.jit
def _uses(first_tile: tl.tensor, end_tile: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Whether each row uses each tile."""
    return (first_tile[:, None] <= tile[None, :]) & (tile[None, :] < end_tile[:, None])


@triton.jit
def zeros(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """An accumulator. Tensor cores want a tall first operand, so few rows are kept TRANSPOSED."""
    if TRANSPOSED:
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    return total


@triton.jit
def accumulate(
    total: tl.tensor, rows: tl.tensor, columns: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """total + rows columns^T."""
    if TRANSPOSED:
        total = tl.dot(columns, rows.T, total, input_precision="ieee")
    else:
        total = tl.dot(rows, columns.T, total, input_precision="ieee")
    return total


@triton.jit
def add_bias(
    total: tl.tensor, bias: tl.tensor, n_mask: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Add the values that `bias` points at, one for each column, to every row."""
    values = tl.load(bias, n_mask, 0.0).to(tl.float32)
    return total + (values[:, None] if TRANSPOSED else values[None, :])


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """silu(gate) * up. Every kernel takes it from here, so that all of them round it alike."""
    return gate * tl.sigmoid(gate) * up


@triton.jit
def load_starts(
    vector_starts: tl.tensor,
    table: tl.tensor,
    lookup: tl.tensor,
    end: tl.tensor,
    table_stride: tl.tensor,
    VECTORS: tl.constexpr,
) -> tl.tuple:
    """Where B starts, for the tiles from `lookup` on, and the running maximum `vector_starts`.

    With the starts in registers, no load of the expand loop waits for another. `vector_starts`
    turns non-negative once any tile has a vector, which is a gain or a bias.
    """
    tile = lookup + tl.arange(0, LOOKUP_TILES)
    entry = table + tile * table_stride
    starts = tl.load(b_column(entry), tile < end, -1)
    if VECTORS:
        gains = tl.load(gain_column(entry), tile < end, -1)
        biases = tl.load(bias_column(entry), tile < end, -1)
        vector_starts = tl.maximum(vector_starts, tl.maximum(gains, biases))
    return starts, vector_starts


@triton.jit
def expand_step(
    total: tl.tensor,
    starts: tl.tensor,
    lookup: tl.tensor,
    step: tl.tensor,
    h_rows: tl.tensor,
    block: OutputBlock,
    storage: TileStorage,
    BLOCK_R: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Expand the tiles from `step` on into the accumulator, as one more step along K."""
    TILE_RANK: tl.constexpr = layout.TILE_RANK
    r = tl.arange(0, BLOCK_R)
    tile = step + r // TILE_RANK
    # The pipeline reads ahead, past the lookup's tiles.
    start = tl.gather(starts, (tile - lookup) % LOOKUP_TILES, 0)
    uses = _uses(block.first_tile, block.end_tile, tile)
    has_tile = tl.max_constancy(start >= 0, TILE_RANK)[None, :]
    ranks = tl.max_contiguous(tl.multiple_of(start + r % TILE_RANK, 16), TILE_RANK)
    # A row of h starts at the row's own first tile.
    h_origins = (h_rows - block.first_tile * TILE_RANK)[:, None]
    h_block = tl.load(h_origins + (step * TILE_RANK + r)[None, :], has_tile & uses, 0.0)
    b_rows = storage.b + block.n[:, None].to(tl.int64) * storage.b_stride
    b_block = tl.load(b_rows + ranks[None, :], has_tile & block.n_mask[:, None], 0.0)
    return accumulate(total, h_block, b_block, TRANSPOSED)


@triton.jit
def apply_vectors(
    total: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    has_vectors: tl.tensor,
    table: tl.tensor,
    block: OutputBlock,
    storage: TileStorage,
    TRANSPOSED: tl.constexpr,
    part: tl.tensor = 0,
) -> tl.tensor:
    """Apply the gains and biases of tiles begin..end to the rows that use them.

    Where K is split, each part takes the gains, and the first one the biases.

    Plain adapters have none, and pay for no turn of this loop.
    """
    first_tile, end_tile, n, n_mask = block
    for tile in range(begin, tl.where(has_vectors, end, begin)):
        entry = table + tile * storage.table_stride
        gain_at = tl.load(gain_column(entry))
        bias_at = tl.where(part == 0, tl.load(bias_column(entry)), -1)
        scale = tl.load(storage.scales + tile)
        gain = scale * tl.load(storage.b + gain_at + n, n_mask & (gain_at >= 0), 0.0).to(tl.float32)
        bias = scale * tl.load(storage.b + bias_at + n, n_mask & (bias_at >= 0), 0.0).to(tl.float32)
        uses = (first_tile <= tile) & (tile < end_tile)
        if TRANSPOSED:
            total = tl.where(uses[None, :], total * (1 + gain)[:, None] + bias[:, None], total)
        else:
            total = tl.where(uses[:, None], total * (1 + gain)[None, :] + bias[None, :], total)
    return total


@triton.jit
def add_lora(
    total: tl.tensor,
    h_rows: tl.tensor,
    block: OutputBlock,
    table: tl.tensor,
    storage: TileStorage,
    BLOCK_R: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    VECTORS: tl.constexpr,
    SPARSE: tl.constexpr,
    DEPENDENT: tl.constexpr,
    part: tl.tensor = 0,
    PARTS: tl.constexpr = 1,
) -> tl.tensor:
    """Add h B^T to a block's accumulator for every tile that its rows use, then apply vectors.

    SPARSE says that the block's rows may use few of the tiles in the union of their spans.
    Where K is split, the PARTS take the expand's steps in turn.
    """
    BLOCK_TILES: tl.constexpr = BLOCK_R // layout.TILE_RANK
    begin, end = span_union(block.first_tile, block.end_tile, storage.num_tiles)
    vector_starts = tl.full((LOOKUP_TILES,), -1, tl.int64)
    for lookup in range(begin, end, LOOKUP_TILES):
        starts, vector_starts = load_starts(
            vector_starts, table, lookup, end, storage.table_stride, VECTORS
        )
        if SPARSE:
            uses = _uses(block.first_tile, block.end_tile, lookup + tl.arange(0, LOOKUP_TILES))
            starts = tl.where(tl.max(uses.to(tl.int32), 0) > 0, starts, -1)
        if DEPENDENT:
            tl.extra.cuda.gdc_wait()
        first, stop = lookup + part * BLOCK_TILES, tl.minimum(end, lookup + LOOKUP_TILES)
        for step in tl.range(first, stop, PARTS * BLOCK_TILES, num_stages=EXPAND_STAGES):
            total = expand_step(
                total, starts, lookup, step, h_rows, block, storage, BLOCK_R, TRANSPOSED
            )
    if DEPENDENT:  # a block without tiles must not write early either
        tl.extra.cuda.gdc_wait()
    if VECTORS:
        has_vectors = tl.max(vector_starts) >= 0
        total = apply_vectors(
            total, begin, end, has_vectors, table, block, storage, TRANSPOSED, part
        )
    return total
