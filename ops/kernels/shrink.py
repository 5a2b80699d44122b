"""The shrink kernel: h = scale * x A^T for each tile that a block of rows uses."""

import triton
import triton.language as tl


@triton.jit
def pick(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """options[index], for one of three options chosen at run time."""
    return tl.where(index == 0, options[0], tl.where(index == 1, options[1], options[2]))


@triton.jit
def load_spans(
    spans: tl.tensor, m: tl.tensor, tokens: tl.tensor, capacity: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """Each row's first and last tile, cut to what the tile table and h can hold."""
    first = tl.maximum(tl.load(spans + 2 * m, m < tokens, 0), 0)
    last = tl.load(spans + 2 * m + 1, m < tokens, 0)
    return first, tl.minimum(tl.minimum(last, capacity), first + width // 16)


@triton.jit
def span_union(first: tl.tensor, last: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """The smallest range of tiles that covers every row's span."""
    used = first < last
    return tl.min(tl.where(used, first, capacity)), tl.max(tl.where(used, last, 0))


@triton.jit(do_not_specialize=["tokens", "capacity", "slices"])
def shrink_kernel(
    h: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    slices: tl.tensor,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one slice and one block of rows, and every LANES-th tile that they use."""
    program = tl.program_id(0)
    part, lane, block = program % slices, program // slices % LANES, program // slices // LANES
    m = block * BLOCK_M + tl.arange(0, BLOCK_M)
    r, k = tl.arange(0, 16), tl.arange(0, BLOCK_K)
    if DEPENDENT:
        # In this order: the linear behind us reads x without a wait of its own.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    first, last = load_spans(spans, m, tokens, capacity, width)
    begin, end = span_union(first, last, capacity)
    table = pick(part, tables)
    x_rows = x + m[:, None].to(tl.int64) * inputs + k[None, :]
    h_rows = h + (part * tokens + m[:, None]).to(tl.int64) * width + r[None, :]

    for tile in range(begin + lane, end, LANES):
        start = tl.multiple_of(tl.load(table + tile * table_stride), 16)
        owns = (first <= tile) & (tile < last)
        if start >= 0:
            a_rows = a + start + r[None, :] * inputs + k[:, None]
            total = tl.zeros((BLOCK_M, 16), tl.float32)
            for done in range(0, inputs, BLOCK_K):
                inside = k < inputs - done
                x_block = tl.load(x_rows + done, owns[:, None] & inside[None, :], 0.0)
                a_block = tl.load(a_rows + done, inside[:, None], 0.0)
                total = tl.dot(x_block, a_block, total, input_precision="ieee")
            total *= tl.load(scales + tile)
            columns = (tile - first)[:, None] * 16
            tl.store(h_rows + columns, total.to(h.dtype.element_ty), owns[:, None])
