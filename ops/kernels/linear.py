"""The linear kernel: up to three GEMMs on one input, with expand as further steps along K."""

import triton
import triton.language as tl

from .shrink import load_spans, pick, span_union


@triton.jit
def _pick_descriptor(index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """`pick`, by branching: `tl.where` takes no descriptors, and AMD's compiler no such branch."""
    if index == 0:
        chosen = options[0]
    elif index == 1:
        chosen = options[1]
    else:
        chosen = options[2]
    return chosen


@triton.jit
def _accumulate(
    total: tl.tensor, rows: tl.tensor, columns: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """total + rows columns^T. Tensor cores want a tall first operand, so few rows go second."""
    if TRANSPOSED:
        total = tl.dot(columns, rows.T, total, input_precision="ieee")
    else:
        total = tl.dot(rows, columns.T, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens", "capacity"])
def linear_kernel(
    x: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    y0: tl.tensor,
    y1: tl.tensor,
    y2: tl.tensor,
    biases: tl.tuple,
    sizes: tl.tuple,
    tokens: tl.tensor,
    inputs: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    tables: tl.tuple,
    spans: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    b_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """y_s = x w_s^T + bias_s + h_s B^T. Without x, y_s += h_s B^T. Without h, no LoRA.

    With DESCRIPTORS, x, w and y are tensor descriptors. With both x and h, the kernel must be
    launched straight after its own shrink, which has waited for x and runs beside the base GEMM.
    """
    if DEPENDENT:
        if x is None or h is None:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    # No block of columns straddles two slices.
    end0 = tl.cdiv(sizes[0], BLOCK_N)
    end1 = end0 + tl.cdiv(sizes[1], BLOCK_N)
    column_blocks = end1 + tl.cdiv(sizes[2], BLOCK_N)
    row_blocks = tl.cdiv(tokens, BLOCK_M)

    for block in range(tl.program_id(0), row_blocks * column_blocks, tl.num_programs(0)):
        # Programs that run together share rows and weights through the L2 cache.
        row_block, column_block = tl.swizzle2d(
            block // column_blocks, block % column_blocks, row_blocks, column_blocks, 16
        )
        part = (column_block >= end0).to(tl.int32) + (column_block >= end1).to(tl.int32)
        outputs = pick(part, sizes)
        m0 = row_block * BLOCK_M
        n0 = (column_block - tl.where(part == 2, end1, part * end0)) * BLOCK_N
        m, n = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
        if h is not None:
            first, last = load_spans(spans, m, tokens, capacity, width)
        if TRANSPOSED:
            total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        else:
            total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

        if x is not None:
            if DESCRIPTORS:
                w = _pick_descriptor(part, (w0, w1, w2))
                for done in range(0, inputs, BLOCK_K):
                    total = _accumulate(total, x.load([m0, done]), w.load([n0, done]), TRANSPOSED)
            else:
                k = tl.arange(0, BLOCK_K)[None, :]
                x_rows = x + m[:, None].to(tl.int64) * inputs + k
                w_rows = pick(part, (w0, w1, w2)) + n[:, None].to(tl.int64) * inputs + k
                for done in range(0, inputs, BLOCK_K):
                    inside = k < inputs - done
                    x_block = tl.load(x_rows + done, inside & (m < tokens)[:, None], 0.0)
                    w_block = tl.load(w_rows + done, inside & (n < outputs)[:, None], 0.0)
                    total = _accumulate(total, x_block, w_block, TRANSPOSED)

        if h is not None:
            begin, end = span_union(first, last, capacity)
            table = pick(part, tables)
            r = tl.arange(0, BLOCK_R)
            h_rows = h + ((part * tokens + m).to(tl.int64) * width - first * 16)[:, None]
            b_rows = b + n[:, None].to(tl.int64) * b_stride
            if DEPENDENT:
                tl.extra.cuda.gdc_wait()
            for step in range(begin, end, BLOCK_R // 16):
                tile = step + r // 16
                start = tl.load(table + tile * table_stride + 1, tile < end, -1)
                live = tl.max_constancy(start >= 0, 16)[None, :]
                ranks = tl.max_contiguous(tl.multiple_of(start + r % 16, 16), 16)
                owns = (first[:, None] <= tile[None, :]) & (tile[None, :] < last[:, None])
                h_block = tl.load(h_rows + (step * 16 + r)[None, :], live & owns, 0.0)
                b_block = tl.load(b_rows + ranks[None, :], live & (n < outputs)[:, None], 0.0)
                total = _accumulate(total, h_block, b_block, TRANSPOSED)

        result = total.T if TRANSPOSED else total
        if biases is not None:
            result += tl.load(pick(part, biases) + n, n < outputs, 0.0).to(tl.float32)[None, :]
        if DESCRIPTORS:
            y = _pick_descriptor(part, (y0, y1, y2))
            y.store([m0, n0], result.to(y.dtype))
        else:
            y = pick(part, (y0, y1, y2))
            y_block = y + m[:, None].to(tl.int64) * outputs + n[None, :]
            present = (m < tokens)[:, None] & (n < outputs)[None, :]
            if x is None:
                result += tl.load(y_block, present, 0.0).to(tl.float32)
            tl.store(y_block, result.to(y.dtype.element_ty), present)
