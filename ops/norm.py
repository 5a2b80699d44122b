"""RMSNorm and RoPE, fused with their neighbours. Only passes emit these, and only for a GPU.

A norm's `weight` is [w] or, if adapters may replace it, [w, tiles, pool, norm_tiles]. In the
second form, row m takes its weight from pool.flat at tiles[norm_tiles[m] - 1, TileColumn.GAIN],
if norm_tiles[m] > 0 and that entry is not -1.
None of the four may be the output of a kernel in the same step: they are read early.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import TileColumn


@torch.library.custom_op("compiled_lora::add_rms_norm", mutates_args=())
def add_rms_norm(
    terms: Sequence[Tensor], weight: Sequence[Tensor], eps: float, offset: float
) -> list[Tensor]:
    """RMSNorm of x, which is one term or, with a residual, the sum of two.

    Returns [x / sqrt(mean(x^2) + eps) * (weight + offset)], and then x too if it is a sum.
    The one or two terms are [..., H], with a row for each token. Mutates nothing.
    """
    terms = [term.contiguous() for term in terms]
    if terms[0].is_cuda:
        from .kernels import norm as kernels

        return kernels.add_rms_norm(terms, weight, eps, offset)
    x = terms[0] if len(terms) == 1 else terms[0] + terms[1]
    y = _normalise(x.view(-1, 1, x.shape[-1]), weight, eps, offset).view(x.shape).to(x.dtype)
    return [y, x][: len(terms)]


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
) -> Tensor:
    """Apply RoPE to q and k, and write k and v to the KV cache.

    Returns rotate(q), and sets keys[slots] = rotate(k) and values[slots] = v.
    rotate(x) = x * cos + cat(-x[D / 2 :], x[: D / 2]) * sin, after an RMSNorm over each head if
    there are weights. q, k and v are [1, T, heads, D], cos and sin [1, T, D], the caches
    [slots, heads, D] and the result [T, heads, D].
    """
    if q.is_cuda:
        from .kernels import norm as kernels

        q, k, v, cos, sin = (tensor.contiguous() for tensor in (q, k, v, cos, sin))
        return kernels.rotate_and_cache(
            q, k, v, cos, sin, keys, values, slots, q_weight, k_weight, eps, offset
        )

    def rotate(x: Tensor, weight: Sequence[Tensor]) -> Tensor:
        x = _normalise(x[0], weight, eps, offset) if weight else x[0].float()
        first, second = x.chunk(2, dim=-1)
        return (x * cos[0, :, None] + torch.cat([-second, first], -1) * sin[0, :, None]).to(q.dtype)

    keys[slots] = rotate(k, k_weight)
    values[slots] = v[0]
    return rotate(q, q_weight).contiguous()


def _normalise(x: Tensor, weight: Sequence[Tensor], eps: float, offset: float) -> Tensor:
    """RMSNorm in float32 of x, [T, heads, width], with each row's own weight."""
    rows = weight[0].float().repeat(len(x), 1)
    if len(weight) > 1:
        _, tiles, pool, norm_tiles = weight
        starts = torch.where(norm_tiles > 0, tiles[norm_tiles - 1, TileColumn.GAIN], -1)
        is_replaced = starts >= 0
        elements = starts[is_replaced, None] + torch.arange(x.shape[2])
        rows[is_replaced] = pool.view(-1)[elements].float()
    return torch.rms_norm(x.float(), x.shape[-1:], eps=eps) * (rows[:, None] + offset)


@add_rms_norm.register_fake
def _(terms: Sequence[Tensor], *_: object, **__: object) -> list[Tensor]:
    return [terms[0].new_empty(terms[0].shape) for _ in terms]


@rotate_and_cache.register_fake
def _(q: Tensor, *_: object, **__: object) -> Tensor:
    return q.new_empty(q.shape[1:])
