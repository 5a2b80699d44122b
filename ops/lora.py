"""LoRA over rank tiles: shrink, expand, and the linear that fuses both.

An adapter is a list of tiles, each `TILE_RANK` ranks wide. The ops share these arguments:

    a, b        tile storage, contiguous. The engine passes its pool as both.
    tile_table  int64 [>= num_tiles, 2]: where tile t of this linear starts in `a` and in `b`, in
                elements, each a multiple of 16. -1 if this linear has no such tile.
                    A_t[r, k] = a.flat[start + r * K + k]
                    B_t[n, r] = b.flat[start + n * b.shape[1] + r]
                Two more columns, if given, say where in `b` the tile's gain and bias start, each
                of N elements or -1. After the expand, out += scales[t] * (gain * out + bias).
                `layout.TileColumn` names the four columns.
    spans       int32 [T, 2]: row m uses tiles spans[m, 0] <= t < spans[m, 1]. An empty span means
                no adapter. The ops are quickest when rows that share a span are adjacent.
    scales      float32 [num_tiles]: the factor of each tile. With none, no LoRA work is launched.
    reads_ahead whether a GPU may read all but x at once, since no running kernel writes them.

A row never reads another row's numbers, so padding rows may hold anything. B must be finite: a
GPU multiplies it by zero for the neighbouring rows. The engine refuses an adapter that is not.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import lora_reference as reference
from .layout import LoRA, shrunk_width


@torch.library.custom_op("compiled_lora::lora_shrink", mutates_args=())
def lora_shrink(x: Tensor, a: Tensor, tile_table: Tensor, spans: Tensor, scales: Tensor) -> Tensor:
    """Multiply each row by its adapters' A: the first half of LoRA.

    h[m, 16 j : 16 (j + 1)] = scales[t] * x[m] A_t^T for the row's j-th tile t, else zero.
    x is [T, K] and h is [T, min(16 num_tiles, MAX_RANK)]. Mutates nothing.
    """
    h = x.new_zeros(x.shape[0], shrunk_width(scales))
    lora = LoRA.if_active([tile_table], a, a, spans, scales)
    if lora is None:
        return h
    if x.is_cuda:
        from .kernels import lora as kernels

        kernels.shrink_into(h, x.contiguous(), lora)
    else:
        reference.shrink_into(h, x, a, tile_table, reference.tile_uses(spans, scales))
    return h


@torch.library.custom_op("compiled_lora::lora_expand", mutates_args=())
def lora_expand(
    y: Tensor, h: Tensor, b: Tensor, tile_table: Tensor, spans: Tensor, scales: Tensor
) -> Tensor:
    """Multiply each shrunk row by its adapters' B and add it to y: the second half of LoRA.

    out[m] = y[m] + sum of h[m, 16 j : 16 (j + 1)] B_t^T over the row's tiles t.
    y and out are [T, N], in h's dtype or float32, and h comes from `lora_shrink`. Mutates nothing.
    """
    out = y.clone(memory_format=torch.contiguous_format)
    lora = LoRA.if_active([tile_table], b, b, spans, scales)
    if lora is None:
        return out
    if y.is_cuda:
        from .kernels import lora as kernels

        kernels.expand_into(out, h.contiguous(), lora)
    else:
        reference.expand_into(out, h, b, tile_table, reference.tile_uses(spans, scales))
    return out


@torch.library.custom_op("compiled_lora::fused_linear", mutates_args=())
def fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
    *,
    reads_ahead: bool = False,
) -> list[Tensor]:
    """Up to `MAX_SLICES` linears of one input, each with its adapters.

    out[s] = lora_expand(x weights[s]^T + biases[s], lora_shrink(x)), both with tile_tables[s].
    x is [T, K], weights[s] is [N_s, K] and out[s] is [T, N_s]. `biases` and `tile_tables` each hold
    one tensor a weight, or none, and a bias is contiguous. Mutates nothing.
    """
    lora = LoRA.if_active(tile_tables, a, b, spans, scales)
    if x.is_cuda:
        from .kernels import lora as kernels

        return kernels.linear(x.contiguous(), weights, biases, lora, reads_ahead=reads_ahead)
    return reference.linear(x, weights, biases, lora)


@torch.library.custom_op("compiled_lora::fused_swiglu", mutates_args=())
def fused_swiglu(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
    *,
    reads_ahead: bool = False,
) -> Tensor:
    """silu(gate) * up, where gate, up = fused_linear(...) of two like weights. Mutates nothing."""
    lora = LoRA.if_active(tile_tables, a, b, spans, scales)
    if x.is_cuda:
        from .kernels import lora as kernels

        return kernels.swiglu(x.contiguous(), weights, biases, lora, reads_ahead=reads_ahead)
    gate, up = reference.linear(x, weights, biases, lora)
    return F.silu(gate, inplace=True).mul_(up)


def kernel_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` by `fused_linear`, which can be batch-invariant where a library's GEMM is not."""
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    y: Tensor = fused_linear(rows, [weight.contiguous()], [] if bias is None else [bias], [])[0]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


@lora_shrink.register_fake
def _(x: Tensor, a: Tensor, tile_table: Tensor, spans: Tensor, scales: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], shrunk_width(scales))


@lora_expand.register_fake
def _(y: Tensor, h: Tensor, b: Tensor, tile_table: Tensor, spans: Tensor, scales: Tensor) -> Tensor:
    return y.new_empty(y.shape)


@fused_linear.register_fake
def _(x: Tensor, weights: Sequence[Tensor], *_: object, **__: object) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


@fused_swiglu.register_fake
def _(x: Tensor, weights: Sequence[Tensor], *_: object, **__: object) -> Tensor:
    return x.new_empty(x.shape[0], weights[0].shape[0])
