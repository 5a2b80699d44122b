"""RMSNorm and RoPE. Each reads its weights while the GEMM ahead of it is still running."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .columns import gain_column
from .gpu import Gpu, launch

_BLOCK_HEADS = 8


@triton.jit
def _load_weight(
    weight: tl.tuple, table_stride: tl.tensor, row: tl.tensor, n: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Elements n of a row's norm weight: its adapter's if that has one, else the model's."""
    values = tl.load(weight[0] + n, mask, 0.0).to(tl.float32)
    if len(weight) > 1:
        _, table, pool, norm_tiles = weight
        tile = tl.load(norm_tiles + row) - 1
        start = tl.load(gain_column(table + tile * table_stride), tile >= 0, -1)
        own = tl.load(pool + tl.multiple_of(start, 16) + n, mask & (start >= 0), 0.0)
        values = tl.where(start >= 0, own.to(tl.float32), values)
    return values


@triton.jit
def norm_kernel(
    outputs: tl.tuple,
    terms: tl.tuple,
    weight: tl.tuple,
    table_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`add_rms_norm` for one row, which a program holds whole."""
    row = tl.program_id(0)
    n = tl.arange(0, triton.next_power_of_2(WIDTH))
    elements = row.to(tl.int64) * WIDTH + n
    mask = n < WIDTH
    gain = _load_weight(weight, table_stride, row, n, mask) + offset
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    x = tl.load(terms[0] + elements, mask, 0.0).to(tl.float32)
    if len(terms) > 1:
        x += tl.load(terms[1] + elements, mask, 0.0).to(tl.float32)
        tl.store(outputs[1] + elements, x.to(outputs[1].dtype.element_ty), mask)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    tl.store(outputs[0] + elements, y.to(outputs[0].dtype.element_ty), mask)


@triton.jit
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tuple,
    table_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    first_head: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Normalise and rotate a block of one token's heads, each as two halves.

    `out` is where the token's first head goes.
    """
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0)
    heads = first_head + tl.arange(0, BLOCK_H)[:, None]
    # Every load has the block's shape, so no value moves between threads.
    d, heads = tl.broadcast(tl.arange(0, triton.next_power_of_2(HALF))[None, :], heads)
    elements = heads * DIM + d
    mask = (heads < HEADS) & (d < HALF)
    if weight is not None:
        low_gain = _load_weight(weight, table_stride, row, d, d < HALF) + offset
        high_gain = _load_weight(weight, table_stride, row, d + HALF, d < HALF) + offset
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    x += row.to(tl.int64) * HEADS * DIM
    low = tl.load(x + elements, mask, 0.0).to(tl.float32)
    high = tl.load(x + elements + HALF, mask, 0.0).to(tl.float32)
    angles = row * DIM + d
    cos_low, cos_high = tl.load(cos + angles, d < HALF), tl.load(cos + angles + HALF, d < HALF)
    sin_low, sin_high = tl.load(sin + angles, d < HALF), tl.load(sin + angles + HALF, d < HALF)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low, high = low * scale * low_gain, high * scale * high_gain
    DTYPE: tl.constexpr = out.dtype.element_ty
    tl.store(out + elements, (low * cos_low - high * sin_low).to(DTYPE), mask)
    tl.store(out + elements + HALF, (high * cos_high + low * sin_high).to(DTYPE), mask)


@triton.jit
def rotary_kernel(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    q_weight: tl.tuple,
    k_weight: tl.tuple,
    table_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`rotate_and_cache` for a block of one token's heads.

    The grid is (tokens, blocks of heads): the queries', then the keys', then the values'.
    """
    row, block = tl.program_id(0), tl.program_id(1)
    Q_BLOCKS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    KV_BLOCKS: tl.constexpr = (KV_HEADS + BLOCK_H - 1) // BLOCK_H
    slot = tl.load(slots + row).to(tl.int64) * KV_HEADS * DIM
    if block < Q_BLOCKS:
        _rotate(
            q, cos, sin, q_weight, table_stride, eps, offset,
            block * BLOCK_H, out + row.to(tl.int64) * HEADS * DIM,
            HEADS, DIM, BLOCK_H, DEPENDENT,
        )  # fmt: skip
    elif block < Q_BLOCKS + KV_BLOCKS:
        _rotate(
            k, cos, sin, k_weight, table_stride, eps, offset,
            (block - Q_BLOCKS) * BLOCK_H, keys + slot,
            KV_HEADS, DIM, BLOCK_H, DEPENDENT,
        )  # fmt: skip
    else:
        if DEPENDENT:
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
        SIZE: tl.constexpr = BLOCK_H * triton.next_power_of_2(DIM)
        n = (block - Q_BLOCKS - KV_BLOCKS) * SIZE + tl.arange(0, SIZE)
        value = tl.load(v + row.to(tl.int64) * KV_HEADS * DIM + n, n < KV_HEADS * DIM)
        tl.store(values + slot + n, value, n < KV_HEADS * DIM)


def _table_stride(weight: Sequence[Tensor]) -> int:
    if len(weight) <= 1:
        return 0
    _, table, _, _ = weight
    return table.stride(0)


def add_rms_norm(
    terms: Sequence[Tensor], weight: Sequence[Tensor], eps: float, offset: float
) -> list[Tensor]:
    """The GPU path of `ops.norm.add_rms_norm`."""
    x = terms[0]
    width = x.shape[-1]
    outputs = [x.new_empty(x.shape) for _ in terms]
    launch(
        norm_kernel, (x.numel() // width,), Gpu.of(x.device),
        tuple(outputs), tuple(terms), tuple(weight), _table_stride(weight), eps, offset,
        WIDTH=width, num_warps=8 if width > 1024 else 4,
    )  # fmt: skip
    return outputs


def rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    q_weight: Sequence[Tensor],
    k_weight: Sequence[Tensor],
    eps: float,
    offset: float,
) -> Tensor:
    """The GPU path of `ops.norm.rotate_and_cache`, for contiguous tensors."""
    _, tokens, heads, dim = q.shape
    kv_heads = keys.shape[1]
    out = q.new_empty(q.shape[1:])
    blocks = triton.cdiv(heads, _BLOCK_HEADS) + 2 * triton.cdiv(kv_heads, _BLOCK_HEADS)
    launch(
        rotary_kernel, (tokens, blocks), Gpu.of(q.device),
        out, q, k, v, cos, sin, keys, values, slots,
        tuple(q_weight) or None, tuple(k_weight) or None, _table_stride(q_weight), eps, offset,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, BLOCK_H=_BLOCK_HEADS, num_warps=2,
    )  # fmt: skip
    return out
