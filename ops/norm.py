"""RMSNorm, fused with the residual sum before it. Only a pass emits it, and only for a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import NormWeight, QuantizedRows, TileColumn
from .quantized import round_rows


@torch.library.custom_op("compiled_lora::add_rms_norm", mutates_args=())
def add_rms_norm(
    terms: Sequence[Tensor],
    weight: Sequence[Tensor],
    eps: float,
    offset: float,
    mixture: Tensor | None = None,
    *,
    quantizes: bool = False,
) -> list[Tensor]:
    """RMSNorm of x, which is one term or, with a residual, the sum of two.

    Returns [x / sqrt(mean(x^2) + eps) * (weight + offset)], and then x too if it is a sum.
    With `quantizes`, the results of `quantize_rows` for the first follow.
    The one or two terms are [..., H], with a row for each token. `weight` is a `NormWeight` as a
    list. With a `mixture` [T, k], the second term has k rows for each token, which stand for their
    sum with these weights. Mutates nothing.
    """
    terms = [term.contiguous() for term in terms]
    norm_weight = NormWeight.from_list(weight)
    if terms[0].is_cuda:
        from .kernels import norm as kernels

        return kernels.add_rms_norm(terms, norm_weight, eps, offset, quantizes, mixture)
    if mixture is not None:
        by_token = terms[1].view(*mixture.shape, -1).float()
        terms[1] = (by_token * mixture[..., None]).sum(1).to(terms[0].dtype).view(terms[0].shape)
    x = terms[0] if len(terms) == 1 else terms[0] + terms[1]
    y = normalise(x.view(-1, 1, x.shape[-1]), norm_weight, eps, offset).view(x.shape).to(x.dtype)
    results = [y, x][: len(terms)]
    return [*results, *round_rows(y.view(-1, y.shape[-1]))] if quantizes else results


def normalise(x: Tensor, weight: NormWeight[Tensor], eps: float, offset: float) -> Tensor:
    """RMSNorm in float32 of x, [T, heads, width], with each row's own weight."""
    rows = weight.base.float().repeat(len(x), 1)
    if weight.overrides:
        tile_table, pool, norm_tiles = weight.overrides
        starts = torch.where(norm_tiles > 0, tile_table[norm_tiles - 1, TileColumn.GAIN], -1)
        is_replaced = starts >= 0
        elements = starts[is_replaced, None] + torch.arange(x.shape[2])
        rows[is_replaced] = pool.view(-1)[elements].float()
    return torch.rms_norm(x.float(), x.shape[-1:], eps=eps) * (rows[:, None] + offset)


@add_rms_norm.register_fake
def _(terms: Sequence[Tensor], *_: object, quantizes: bool = False) -> list[Tensor]:
    results = [terms[0].new_empty(terms[0].shape) for _ in terms]
    return [*results, *QuantizedRows.empty_for(terms[0])] if quantizes else results
