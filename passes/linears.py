"""Recognises and builds linears in an ATen graph."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ops import gate, lora  # noqa: F401 (registers the ops)

aten = torch.ops.aten
SHRINK = torch.ops.compiled_lora.lora_shrink.default
EXPAND = torch.ops.compiled_lora.lora_expand.default
FUSED = torch.ops.compiled_lora.fused_linear.default
GATE = torch.ops.compiled_lora.gate_gemm.default
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
)


class Linear(NamedTuple):
    """`result` is x weight^T + bias, with an adapter's delta if there are `tiles`."""

    result: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None
    tiles: fx.Node | None = None
    lora: tuple[Any, ...] = ()
    """The fused op's a, b, spans and scales."""


def match_plain(node: fx.Node) -> Linear | None:
    """The `mm` or `addmm` that `F.linear` turns into."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    args: Any = node.args
    *bias, x, transposed = args
    if transposed.target is not aten.permute.default or list(transposed.args[1]) != [1, 0]:
        return None
    weight = transposed.args[0]
    for vector in (value(b) for b in bias):
        if vector.shape != value(weight).shape[:1] or not vector.is_contiguous():
            return None
    return Linear(node, x, weight, *bias)


def match_fused(node: fx.Node) -> Linear | None:
    """A fused linear of one weight."""
    args: Any = node.args
    if node.target is not FUSED or len(args[1]) != 1 or len(node.users) != 1 or node.kwargs:
        return None
    x, (weight,), biases, tiles, *shared = args
    (result,) = node.users
    return Linear(result, x, weight, next(iter(biases), None), next(iter(tiles), None), (*shared,))


def match(node: fx.Node) -> Linear | None:
    return match_fused(node) or match_plain(node)


def is_upcast(node: fx.Node) -> bool:
    return node.target is CONVERT and node.args[1] is torch.float32


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def rows_of(x: fx.Node) -> tuple[fx.Node, int]:
    """Equal for two matrices that are the same tensor, reshaped separately to the same width."""
    source: Any = x
    while source.target in RESHAPES:
        source = source.args[0]
    return source, int(value(x).shape[1])


def replace_with_fused(graph: fx.Graph, linears: Sequence[Linear], before: fx.Node) -> None:
    """Compute linears that share x and `lora` in one op, and erase what that leaves unused."""
    weights = [linear.weight for linear in linears]
    biases = [linear.bias for linear in linears if linear.bias is not None]
    tiles = [linear.tiles for linear in linears if linear.tiles is not None]
    with graph.inserting_before(before):
        fused = graph.call_function(FUSED, (linears[0].x, weights, biases, tiles, *linears[0].lora))
        fused.meta["val"] = [value(linear.result) for linear in linears]
        for index, linear in enumerate(linears):
            output = graph.call_function(operator.getitem, (fused, index))
            output.meta["val"] = value(linear.result)
            linear.result.replace_all_uses_with(output)
    for linear in linears:
        erase_unused(graph, linear.result)


def erase_unused(graph: fx.Graph, node: fx.Node) -> None:
    if node.op == "call_function" and not node.users and not node._erased:
        inputs = node.all_input_nodes
        graph.erase_node(node)
        for source in inputs:
            erase_unused(graph, source)
