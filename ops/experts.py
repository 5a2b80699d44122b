"""A mixture of experts: routing, and the experts' linears with their LoRA.

A token that chooses k experts makes k pairs, and pair p belongs to token p // k.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import lora_reference as reference
from .gemm import isolated_linear
from .layout import TILE_RANK, LoRA, Routes, TileColumn


@torch.library.custom_op("compiled_lora::top_k", mutates_args=())
def top_k(
    scores: Tensor, k: int, softmax: bool = False, normalizes: bool = False
) -> tuple[Tensor, Tensor]:
    """`torch.topk` over the rows of [T, E], or of their softmax. Mutates nothing.

    If it `normalizes`, each row's k values are divided by their sum.
    """
    if scores.is_cuda:
        from .kernels import routing

        values, indices = routing.top_k(scores.contiguous(), k, softmax, normalizes)
        return values, indices
    values, indices = (scores.softmax(-1) if softmax else scores).contiguous().topk(k)
    return values / values.sum(-1, keepdim=True) if normalizes else values, indices


@torch.library.custom_op("compiled_lora::route_top_k", mutates_args=())
def route_top_k(
    scores: Tensor, k: int, softmax: bool, normalizes: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of `top_k`, and then those of `expert_routes` for its indices."""
    if scores.is_cuda:
        from .kernels import routing

        choices, routes = routing.route_top_k(scores.contiguous(), k, softmax, normalizes)
        return *choices, *routes
    values, indices = top_k(scores, k, softmax, normalizes)
    return values, indices, *expert_routes(indices, scores.shape[1])


@torch.library.custom_op("compiled_lora::expert_routes", mutates_args=())
def expert_routes(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Sort the pairs by expert: e's are order[offsets[e] : offsets[e + 1]], in rising order.

    choices is int64 [T, k], each in [0, experts). Returns order, int32 [T k], and offsets,
    int32 [experts + 1]. Mutates nothing.
    """
    if choices.is_cuda:
        from .kernels import routing

        order, offsets = routing.routes(choices.contiguous(), experts)
        return order, offsets
    ranked, order = choices.flatten().sort(stable=True)
    return order.int(), torch.searchsorted(ranked, torch.arange(experts + 1), out_int32=True)


@torch.library.custom_op("compiled_lora::expert_linear", mutates_args=())
def expert_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
    *,
    reads_ahead: bool = False,
) -> Tensor:
    """out[p] = x[p] weight[e]^T + bias[e] for pair p's expert e, with LoRA as in `ops.lora`.

    x is [T k, K], or [T, K] if a token's pairs share its row. weight is [E, N, K] and bias [E, N],
    contiguous; out is [T k, N], and spans has a row for each token. `tile_tables` divides the N
    columns into equal slices. A tile or vector lies in the pool once for each expert, end to end.
    `reads_ahead` covers the routes too. Mutates nothing.
    """
    lora = LoRA.if_active(tile_tables, a, b, spans, scales)
    if not weight.is_contiguous():
        raise ValueError("expert_linear takes a contiguous weight")
    if x.is_cuda:
        from .kernels import experts as kernels

        operands = (x.contiguous(), weight, bias, Routes(order, offsets), lora)
        return kernels.expert_linear(*operands, reads_ahead=reads_ahead)

    def product(expert: int, rows: Tensor) -> Tensor:
        return isolated_linear(x[rows], weight[expert], None if bias is None else bias[expert])

    return for_each_expert(product, x, weight.shape[1], Routes(order, offsets), lora)


@torch.library.custom_op("compiled_lora::expert_swiglu", mutates_args=())
def expert_swiglu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """silu(gate) * up, for the two halves of `expert_linear(...)`. Mutates nothing.

    `tile_tables` holds one for each half, or none.
    """
    if len(tile_tables) not in (0, 2) or not weight.is_contiguous():
        raise ValueError("expert_swiglu takes a contiguous weight, and two tile tables or none")
    adapters = (tile_tables, a, b, spans, scales)
    if x.is_cuda:
        from .kernels import experts as kernels

        routes, lora = Routes(order, offsets), LoRA.if_active(*adapters)
        return kernels.expert_linear(x.contiguous(), weight, bias, routes, lora, is_gated=True)
    gate, up = expert_linear(x, weight, bias, order, offsets, *adapters).chunk(2, dim=1)
    result: Tensor = F.silu(gate) * up
    return result


def for_each_expert(
    product: Callable[[int, Tensor], Tensor],
    x: Tensor,
    outputs: int,
    routes: Routes,
    lora: LoRA | None,
) -> Tensor:
    """The PyTorch path of the experts' linears. `product` gives an expert's, for rows of x."""
    num_pairs = len(routes.order)
    out = x.new_empty(num_pairs, outputs)
    for expert, pairs in enumerate(routes.order.long().split(routes.offsets.diff().tolist())):
        if not len(pairs):
            continue
        rows = pairs // (num_pairs // len(x))
        y = product(expert, rows)
        if lora:
            _add_lora(y, x[rows], lora, expert, tokens=pairs // (num_pairs // len(lora.spans)))
        out[pairs] = y
    return out


def _add_lora(y: Tensor, x: Tensor, lora: LoRA, expert: int, tokens: Tensor) -> None:
    """Add the adapters' delta to one expert's output y. `tokens` says whose each row is."""
    uses = reference.tile_uses(lora.spans[tokens], lora.scales)
    h = x.new_empty(len(x), lora.width)
    inputs = x.shape[1]
    for y_slice, table in zip(y.chunk(len(lora.tile_tables), dim=1), lora.tile_tables, strict=True):
        outputs = y_slice.shape[1]
        sizes = {
            TileColumn.A: TILE_RANK * inputs,
            TileColumn.B: TILE_RANK * outputs,
            TileColumn.GAIN: outputs,
            TileColumn.BIAS: outputs,
        }
        expert_strides = torch.tensor([sizes[column] for column in TileColumn][: table.shape[1]])
        starts = table[: len(lora.scales)]
        starts = torch.where(starts < 0, -1, starts + expert * expert_strides)
        reference.shrink_into(h, x, lora.a, starts, uses)
        reference.expand_into(y_slice, h, lora.b, starts, uses)


@top_k.register_fake
def _(scores: Tensor, k: int, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    shape = (scores.shape[0], k)
    return scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)


@route_top_k.register_fake
def _(scores: Tensor, k: int, *_: object, **__: object) -> tuple[Tensor, ...]:
    tokens, experts = scores.shape
    return *top_k(scores, k), *Routes.empty_for(scores, tokens * k, experts)


@expert_routes.register_fake
def _(choices: Tensor, experts: int) -> tuple[Tensor, ...]:
    return tuple(Routes.empty_for(choices, choices.numel(), experts))


@expert_swiglu.register_fake
def _(x: Tensor, weight: Tensor, bias: object, order: Tensor, *_: object, **__: object) -> Tensor:
    return x.new_empty(order.shape[0], weight.shape[1] // 2)


@expert_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: object, order: Tensor, *_: object, **__: object) -> Tensor:
    return x.new_empty(order.shape[0], weight.shape[1])
