"""Device functions for a block's product with its weight, whether that is dense or quantised."""

import triton
import triton.language as tl

from .. import packed
from .blocks import accumulate
from .widen import (
    Factors,
    WeightRows,
    block_columns,
    code_columns,
    load_group_factors,
    load_row_scales,
    widen,
)


@triton.jit
def _with_n(rows: WeightRows, n: tl.tensor) -> WeightRows:
    return WeightRows(rows.slice_id, rows.expert, n, rows.outputs, rows.inputs)


@triton.jit
def _by_column(values: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """A value for each column of the output, shaped to broadcast over an accumulator."""
    return values[:, None] if TRANSPOSED else values[None, :]


@triton.jit
def load_inputs(
    x_rows: tl.tensor, m_mask: tl.tensor, k0: tl.tensor, inputs: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """One step of the rows of x that `x_rows` points at."""
    k = tl.arange(0, BLOCK_K)[None, :]
    return tl.load(x_rows[:, None] + k + k0, m_mask[:, None] & (k < inputs - k0), 0.0)


@triton.jit
def load_weights(w: tl.tensor, k0: tl.tensor, rows: WeightRows, BLOCK_K: tl.constexpr) -> tl.tensor:
    """One step of these rows of a weight, or of its codes."""
    CODES: tl.constexpr = w.dtype.element_ty
    width, first = code_columns(rows.inputs, CODES), code_columns(k0, CODES)
    columns = tl.arange(0, block_columns(BLOCK_K, CODES))[None, :]
    w_rows = w + (rows.expert * rows.outputs + rows.n)[:, None].to(tl.int64) * width + columns
    mask = (rows.n < rows.outputs)[:, None] & (columns < width - first)
    return tl.load(w_rows + first, mask, 0.0)


@triton.jit
def multiply(
    total: tl.tensor,
    x_block: tl.tensor,
    w_block: tl.tensor,
    k0: tl.tensor,
    rows: WeightRows,
    factors: Factors,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """One step along K, from input k0: total + x_block W^T, but for `apply_scales`."""
    if ENCODING is None:
        total = accumulate(total, x_block, w_block, TRANSPOSED)
    elif factors.x_scales is None:
        column = _with_n(rows, rows.n[:, None])
        values = widen(w_block, k0, column, factors, x_block.dtype, ENCODING)
        total = accumulate(total, x_block, values, TRANSPOSED)
    elif factors.group_scales is None:
        if ENCODING.promotes_sums:
            total += accumulate(tl.zeros_like(total), x_block, w_block, TRANSPOSED)
        else:
            total = accumulate(total, x_block, w_block, TRANSPOSED)
    else:
        tl.static_assert(x_block.shape[1] == packed.STRIPE, "a step must be one group")
        scales = load_group_factors(factors.group_scales, rows, k0 // packed.STRIPE, packed.STRIPE)
        product = accumulate(tl.zeros_like(total), x_block, w_block, TRANSPOSED)
        total += product * _by_column(scales.to(tl.float32), TRANSPOSED)
    return total


@triton.jit
def multiply_by_warps(
    x_rows: tl.tensor,
    m_mask: tl.tensor,
    codes: tl.tensor,
    n0: tl.tensor,
    k_start: tl.tensor,
    k_stop: tl.tensor,
    rows: WeightRows,
    factors: Factors,
    ENCODING: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """A transposed block's whole product with weights that are widened, for very few rows.

    Each warp takes its own part of every step along K, so a narrow block keeps them all busy, and
    none waits for a product of the whole warp group.
    """
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    BLOCK_N: tl.constexpr = rows.n.shape[0]
    WARP_K: tl.constexpr = BLOCK_K // WARPS
    CODES: tl.constexpr = codes.dtype.element_ty
    COLUMNS: tl.constexpr = block_columns(WARP_K, CODES)
    # The weight's block is two-dimensional, with each warp's rows after the last one's.
    index = tl.arange(0, WARPS * BLOCK_N)[:, None]
    warp = index // BLOCK_N
    n = n0 + index % BLOCK_N
    width = code_columns(rows.inputs, CODES)
    columns = warp * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    w_rows = codes + n.to(tl.int64) * width + columns
    k = tl.arange(0, WARPS)[:, None, None] * WARP_K + tl.arange(0, WARP_K)[None, :, None]
    each = tl.zeros((WARPS, BLOCK_N, BLOCK_M), tl.float32)
    for k0 in range(k_start, k_stop, BLOCK_K):
        first = code_columns(k0, CODES)
        block = tl.load(w_rows + first, (n < rows.outputs) & (columns < width - first), 0)
        x_mask = m_mask[None, None, :] & (k < rows.inputs - k0)
        x_block = tl.load(x_rows[None, None, :] + k0 + k, x_mask, 0.0)
        own_k0 = k0 + warp * WARP_K
        values = widen(block, own_k0, _with_n(rows, n), factors, x_block.dtype, ENCODING)
        each = tl.dot(values.reshape(WARPS, BLOCK_N, WARP_K), x_block, each)
    return tl.sum(each, 0)


@triton.jit
def apply_scales(
    total: tl.tensor,
    x_row: tl.tensor,
    m_mask: tl.tensor,
    rows: WeightRows,
    factors: Factors,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Scale a finished product by its weight's rows and by x's, before anything is added to it."""
    if ENCODING is not None:
        if factors.row_scales is not None:
            total *= _by_column(load_row_scales(factors, rows), TRANSPOSED)
        if factors.x_scales is not None:
            total *= _by_column(tl.load(factors.x_scales + x_row, m_mask, 0.0), not TRANSPOSED)
    return total
