"""What the GEMM kernels share: finding a block's rows and tiles, and adding LoRA to its result."""

import triton
import triton.language as tl

CHUNK = tl.constexpr(32)
"""Tiles whose entries in the table are read at once: one for each thread of a warp."""


@triton.jit
def pick(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """options[index], for one of three options chosen at run time."""
    return tl.where(index == 0, options[0], tl.where(index == 1, options[1], options[2]))


@triton.jit
def expert_rows(
    block: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Each expert's rows start a new block. Returns a block's rows, which exist, and its expert.

    Past the last block, the expert is EXPERTS or more.
    """
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts, stops = tl.load(offsets + e, e < EXPERTS, 0), tl.load(offsets + e + 1, e < EXPERTS, 0)
    blocks = tl.cdiv(stops - starts, BLOCK_M)
    ends = tl.cumsum(blocks, 0)
    expert = tl.sum((ends <= block).to(tl.int32))
    start = tl.sum(tl.where(e == expert, starts + (block - ends + blocks) * BLOCK_M, 0))
    at = start + tl.arange(0, BLOCK_M)
    exists = at < tl.sum(tl.where(e == expert, stops, 0))
    return tl.load(order + at, exists, 0), exists, expert


@triton.jit
def load_spans(
    spans: tl.tensor, m: tl.tensor, exists: tl.tensor, capacity: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """Each row's first and last tile, cut to what the tile table and h can hold."""
    first = tl.maximum(tl.load(spans + 2 * m, exists, 0), 0)
    last = tl.load(spans + 2 * m + 1, exists, 0)
    return first, tl.minimum(tl.minimum(last, capacity), first + width // 16)


@triton.jit
def span_union(first: tl.tensor, last: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """The smallest range of tiles that covers every row's span."""
    used = first < last
    return tl.min(tl.where(used, first, capacity)), tl.max(tl.where(used, last, 0))


@triton.jit
def _owns(first: tl.tensor, last: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Whether each row uses each tile."""
    return (first[:, None] <= tile[None, :]) & (tile[None, :] < last[:, None])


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
    total: tl.tensor, bias: tl.tensor, present: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    values = tl.load(bias, present, 0.0).to(tl.float32)
    return total + (values[:, None] if TRANSPOSED else values[None, :])


@triton.jit
def load_starts(
    marks: tl.tensor,
    table: tl.tensor,
    chunk: tl.tensor,
    end: tl.tensor,
    table_stride: tl.tensor,
    VECTORS: tl.constexpr,
) -> tl.tuple:
    """Where B starts, for a chunk of tiles. `marks` turns non-negative if any has a vector.

    With the starts in registers, no load of the expand loop waits for another.
    """
    tile = chunk + tl.arange(0, CHUNK)
    entry = table + tile * table_stride
    starts = tl.load(entry + 1, tile < end, -1)
    if VECTORS:
        gains, biases = tl.load(entry + 2, tile < end, -1), tl.load(entry + 3, tile < end, -1)
        marks = tl.maximum(marks, tl.maximum(gains, biases))
    return starts, marks


@triton.jit
def expand_step(
    total: tl.tensor,
    starts: tl.tensor,
    chunk: tl.tensor,
    step: tl.tensor,
    h_rows: tl.tensor,
    block: tl.tuple,
    shared: tl.tuple,
    BLOCK_R: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Expand the tiles from `step` on into the accumulator, as one more step along K."""
    first, last, _, n, present = block
    b, b_stride = shared[0], shared[3]
    r = tl.arange(0, BLOCK_R)
    tile = step + r // 16
    start = tl.gather(starts, (tile - chunk) % CHUNK, 0)  # the pipeline looks past the chunk
    owns = _owns(first, last, tile)
    live = tl.max_constancy(start >= 0, 16)[None, :]
    ranks = tl.max_contiguous(tl.multiple_of(start + r % 16, 16), 16)
    h_block = tl.load((h_rows - first * 16)[:, None] + (step * 16 + r)[None, :], live & owns, 0.0)
    b_rows = b + n[:, None].to(tl.int64) * b_stride
    b_block = tl.load(b_rows + ranks[None, :], live & present[:, None], 0.0)
    return accumulate(total, h_block, b_block, TRANSPOSED)


@triton.jit
def apply_vectors(
    total: tl.tensor,
    begin: tl.tensor,
    is_marked: tl.tensor,
    table: tl.tensor,
    block: tl.tuple,
    shared: tl.tuple,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Plain adapters have no vectors, and pay for no turn of this loop."""
    first, last, end, n, present = block
    b, scales, table_stride, _ = shared
    for tile in range(begin, tl.where(is_marked, end, begin)):
        gain_at = tl.load(table + tile * table_stride + 2)
        bias_at = tl.load(table + tile * table_stride + 3)
        scale = tl.load(scales + tile)
        gain = scale * tl.load(b + gain_at + n, present & (gain_at >= 0), 0.0).to(tl.float32)
        bias = scale * tl.load(b + bias_at + n, present & (bias_at >= 0), 0.0).to(tl.float32)
        uses = (first <= tile) & (tile < last)
        if TRANSPOSED:
            total = tl.where(uses[None, :], total * (1 + gain)[:, None] + bias[:, None], total)
        else:
            total = tl.where(uses[:, None], total * (1 + gain)[None, :] + bias[None, :], total)
    return total


@triton.jit
def add_lora(
    total: tl.tensor,
    h_rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    n: tl.tensor,
    present: tl.tensor,
    table: tl.tensor,
    shared: tl.tuple,
    BLOCK_R: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    VECTORS: tl.constexpr,
    SPARSE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> tl.tensor:
    """`n` is the block's rows of B, of which `present` exist.

    SPARSE says that the block's rows may use few of the tiles between their first and last.
    """
    b, scales, capacity, table_stride, b_stride = shared
    begin, end = span_union(first, last, capacity)
    block, pool = (first, last, end, n, present), (b, scales, table_stride, b_stride)
    marks = tl.full((CHUNK,), -1, tl.int64)
    for chunk in range(begin, end, CHUNK):
        starts, marks = load_starts(marks, table, chunk, end, table_stride, VECTORS)
        if SPARSE:
            owns = _owns(first, last, chunk + tl.arange(0, CHUNK))
            starts = tl.where(tl.max(owns.to(tl.int32), 0) > 0, starts, -1)
        if DEPENDENT:
            tl.extra.cuda.gdc_wait()
        stop = tl.minimum(end, chunk + CHUNK)
        for step in tl.range(chunk, stop, BLOCK_R // 16, num_stages=EXPAND_STAGES):
            total = expand_step(
                total, starts, chunk, step, h_rows, block, pool, BLOCK_R, TRANSPOSED
            )
    if DEPENDENT:  # a block without tiles must not write early either
        tl.extra.cuda.gdc_wait()
    if VECTORS:
        total = apply_vectors(total, begin, tl.max(marks) >= 0, table, block, pool, TRANSPOSED)
    return total
