"""RoPE and the KV write. It reads its norms' weights while the GEMM ahead is still running."""

import triton
import triton.language as tl
from torch import Tensor

from ..layout import NormWeight
from .gpu import Gpu, launch
from .norm import WeightOperands, load_weight
from .quantize_kv import as_cached

_BLOCK_HEADS = 8


@triton.jit
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    overrides: tl.tuple,
    table_stride: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    first_head: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Normalise and rotate a block of one token's heads, each as two halves.

    `out` is where the token's first head goes. It has a scale if it is an FP8 cache.
    """
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0)
    heads = first_head + tl.arange(0, BLOCK_H)[:, None]
    # Every load has the block's shape, so no value moves between threads.
    d, heads = tl.broadcast(tl.arange(0, triton.next_power_of_2(HALF))[None, :], heads)
    elements = heads * DIM + d
    mask = (heads < HEADS) & (d < HALF)
    if weight is not None:
        low_gain = load_weight(weight, overrides, table_stride, row, d, d < HALF) + offset
        high_gain = load_weight(weight, overrides, table_stride, row, d + HALF, d < HALF) + offset
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
    x += row.to(tl.int64) * HEADS * DIM
    low = tl.load(x + elements, mask, 0.0).to(tl.float32)
    high = tl.load(x + elements + HALF, mask, 0.0).to(tl.float32)
    angles = row * DIM + d
    cos_low, cos_high = tl.load(cos + angles, d < HALF), tl.load(cos + angles + HALF, d < HALF)
    sin_low, sin_high = tl.load(sin + angles, d < HALF), tl.load(sin + angles + HALF, d < HALF)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low, high = low * scale * low_gain, high * scale * high_gain
    DTYPE: tl.constexpr = x.dtype.element_ty
    new_low = (low * cos_low - high * sin_low).to(DTYPE)
    tl.store(out + elements, as_cached(new_low, out_scale), mask)
    new_high = (high * cos_high + low * sin_high).to(DTYPE)
    tl.store(out + elements + HALF, as_cached(new_high, out_scale), mask)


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
    kv_scales: tl.tensor,
    q_weight: tl.tensor,
    q_overrides: tl.tuple,
    k_weight: tl.tensor,
    k_overrides: tl.tuple,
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
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    row, block = tl.program_id(0), tl.program_id(1)
    Q_BLOCKS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    KV_BLOCKS: tl.constexpr = (KV_HEADS + BLOCK_H - 1) // BLOCK_H
    slot = tl.load(slots + row).to(tl.int64) * KV_HEADS * DIM
    key_scale = None if kv_scales is None else tl.load(kv_scales)
    value_scale = None if kv_scales is None else tl.load(kv_scales + 1)
    if block < Q_BLOCKS:
        _rotate(
            q, cos, sin, q_weight, q_overrides, table_stride, eps, offset,
            block * BLOCK_H, out + row.to(tl.int64) * HEADS * DIM, None,
            HEADS, DIM, BLOCK_H, DEPENDENT,
        )  # fmt: skip
    elif block < Q_BLOCKS + KV_BLOCKS:
        _rotate(
            k, cos, sin, k_weight, k_overrides, table_stride, eps, offset,
            (block - Q_BLOCKS) * BLOCK_H, keys + slot, key_scale,
            KV_HEADS, DIM, BLOCK_H, DEPENDENT,
        )  # fmt: skip
    else:
        if DEPENDENT:
            tl.extra.cuda.gdc_wait()
        SIZE: tl.constexpr = BLOCK_H * triton.next_power_of_2(DIM)
        n = (block - Q_BLOCKS - KV_BLOCKS) * SIZE + tl.arange(0, SIZE)
        value = tl.load(v + row.to(tl.int64) * KV_HEADS * DIM + n, n < KV_HEADS * DIM)
        tl.store(values + slot + n, as_cached(value, value_scale), n < KV_HEADS * DIM)


def rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    q_weight: NormWeight[Tensor] | None,
    k_weight: NormWeight[Tensor] | None,
    eps: float,
    offset: float,
    kv_scales: Tensor | None = None,
) -> Tensor:
    """The GPU path of `ops.rotary.rotate_and_cache`, for contiguous tensors."""
    _, tokens, heads, dim = q.shape
    kv_heads = keys.shape[1]
    out = q.new_empty(q.shape[1:])
    blocks = triton.cdiv(heads, _BLOCK_HEADS) + 2 * triton.cdiv(kv_heads, _BLOCK_HEADS)
    q_norm = WeightOperands.of(q_weight)
    k_norm = WeightOperands.of(k_weight)
    launch(
        rotary_kernel, (tokens, blocks), Gpu.of(q.device),
        out, q, k, v, cos, sin, keys, values, slots, kv_scales,
        q_norm.base, q_norm.overrides, k_norm.base, k_norm.overrides, q_norm.table_stride,
        eps, offset,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, BLOCK_H=_BLOCK_HEADS, num_warps=2,
    )  # fmt: skip
    return out
