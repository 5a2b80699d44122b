"""Recognises and builds linears in an ATen graph."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..ops import gate, lora  # noqa: F401 (registers the ops)
from .nodes import RESHAPES, as_ints, as_node, as_nodes, aten, erase_unused, skip_back, value

SHRINK = torch.ops.compiled_lora.lora_shrink.default
EXPAND = torch.ops.compiled_lora.lora_expand.default
FUSED = torch.ops.compiled_lora.fused_linear.default
GATE = torch.ops.compiled_lora.gate_gemm.default


class LoRAInputs(NamedTuple):
    """The arguments that all the slices of a fused op have in common, in the op's order."""

    a: fx.Node
    b: fx.Node
    spans: fx.Node
    scales: fx.Node


class Linear(NamedTuple):
    """A linear in a graph: `result` is x weight^T + bias, with adapters if it has a tile table."""

    result: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None
    tile_table: fx.Node | None = None
    lora: LoRAInputs | None = None


def match_plain(node: fx.Node) -> Linear | None:
    """The linear that this node is, if it is the `mm` or `addmm` that `F.linear` turns into."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    *biases, x, transposed = map(as_node, node.args)
    if transposed.target is not aten.permute.default or as_ints(transposed.args[1]) != [1, 0]:
        return None
    weight = as_node(transposed.args[0])
    if not biases:
        return Linear(node, x, weight)
    (bias,) = biases
    if value(bias).shape != value(weight).shape[:1] or not value(bias).is_contiguous():
        return None
    return Linear(node, x, weight, bias)


def match_fused(node: fx.Node) -> Linear | None:
    """The linear that this node is, if it is a `fused_linear` of one weight."""
    if node.target is not FUSED or len(node.users) != 1 or node.kwargs:
        return None
    x, weights, biases, tile_tables, *lora_inputs = node.args
    weights, biases, tile_tables = map(as_nodes, (weights, biases, tile_tables))
    if len(weights) != 1:
        return None
    (result,) = node.users
    has_lora = len(lora_inputs) == len(LoRAInputs._fields)
    return Linear(
        result,
        x=as_node(x),
        weight=weights[0],
        bias=biases[0] if biases else None,
        tile_table=tile_tables[0] if tile_tables else None,
        lora=LoRAInputs(*map(as_node, lora_inputs)) if has_lora else None,
    )


def match_linear(node: fx.Node) -> Linear | None:
    """The linear that this node is, whether fused or plain."""
    return match_fused(node) or match_plain(node)


def input_key(x: fx.Node) -> tuple[fx.Node, int]:
    """Identifies a linear's input: equal for one tensor, reshaped separately to the same width."""
    return as_node(skip_back(x, *RESHAPES)), int(value(x).shape[1])


def replace_with_fused(graph: fx.Graph, linears: Sequence[Linear], before: fx.Node) -> None:
    """Compute linears with the same x and `lora` in one op, and erase what that leaves unused."""
    first = linears[0]
    weights = [linear.weight for linear in linears]
    biases = [linear.bias for linear in linears if linear.bias is not None]
    tile_tables = [linear.tile_table for linear in linears if linear.tile_table is not None]
    with graph.inserting_before(before):
        fused = graph.call_function(
            FUSED, (first.x, weights, biases, tile_tables, *(first.lora or ()))
        )
        fused.meta["val"] = [value(linear.result) for linear in linears]
        for index, linear in enumerate(linears):
            output = graph.call_function(operator.getitem, (fused, index))
            output.meta["val"] = value(linear.result)
            linear.result.replace_all_uses_with(output)
    for linear in linears:
        erase_unused(graph, linear.result)
