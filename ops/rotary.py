"""RoPE, fused with the write to the KV cache. Only a pass emits it, and only for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import NormWeight
from .norm import normalise
from .quantize_kv import quantize_kv


@torch.library.custom_op("compiled_lora::rotate_and_cache", mutates_args=("keys", "values"))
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
    kv_scales: Tensor | None = None,
) -> Tensor:
    """Apply RoPE to q and k, and write k and v to the KV cache.

    Returns rotate(q), and sets keys[slots] = rotate(k) and values[slots] = v.
    rotate(x) = x * cos + cat(-x[D / 2 :], x[: D / 2]) * sin, after an RMSNorm over each head if
    there are weights. q, k and v are [1, T, heads, D], cos and sin [1, T, D], the caches
    [slots, heads, D] and the result [T, heads, D]. Each weight is a `NormWeight` as a list, or
    is empty. With `kv_scales` the cache is FP8, and takes what `quantize_kv` would give.
    """
    q_norm = NormWeight.from_list(q_weight) if q_weight else None
    k_norm = NormWeight.from_list(k_weight) if k_weight else None
    if q.is_cuda:
        from .kernels import rotary as kernels

        q, k, v, cos, sin = (tensor.contiguous() for tensor in (q, k, v, cos, sin))
        return kernels.rotate_and_cache(
            q, k, v, cos, sin, keys, values, slots, q_norm, k_norm, eps, offset, kv_scales
        )

    def rotate(x: Tensor, weight: NormWeight[Tensor] | None) -> Tensor:
        x = normalise(x[0], weight, eps, offset) if weight else x[0].float()
        first, second = x.chunk(2, dim=-1)
        return (x * cos[0, :, None] + torch.cat([-second, first], -1) * sin[0, :, None]).to(q.dtype)

    rows = (rotate(k, k_norm), v[0])
    keys[slots], values[slots] = rows if kv_scales is None else quantize_kv(*rows, kv_scales)
    return rotate(q, q_norm).contiguous()


@rotate_and_cache.register_fake
def _(q: Tensor, *_: object, **__: object) -> Tensor:
    return q.new_empty(q.shape[1:])
