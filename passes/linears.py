"""Recognises and builds linears in an ATen graph."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx
from torch.fx.node import Argument

from ..ops.packed import Packed, PackedArguments
from .nodes import (
    RESHAPES,
    as_ints,
    as_node,
    as_nodes,
    aten,
    replace_with_results,
    skip_back,
    value,
)
from .targets import FUSED_LINEAR, QUANTIZED_LINEAR


class LoRAInputs(NamedTuple):
    """The arguments that all the slices of a fused op have in common, in the op's order."""

    a: fx.Node
    b: fx.Node
    spans: fx.Node
    scales: fx.Node


class Quantization(NamedTuple):
    """The operands of a linear whose weight is quantised."""

    weight: Packed[fx.Node]
    x: tuple[fx.Node, ...]
    """The results of `quantize_rows`, or none."""


class Linear(NamedTuple):
    """A linear in a graph: `result` is x weight^T + bias, with adapters if it has a tile table."""

    result: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None
    tile_table: fx.Node | None = None
    lora: LoRAInputs | None = None
    quantization: Quantization | None = None
    """If there is one, `weight` is its codes."""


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


def slices_of(node: fx.Node) -> list[Linear]:
    """The linears of a fused or a quantised op whose results are all read, in the op's order."""
    if node.target not in (FUSED_LINEAR, QUANTIZED_LINEAR) or node.kwargs:
        return []
    x, *others = node.args
    forms: Sequence[Quantization | None]
    if node.target is FUSED_LINEAR:
        weights = as_nodes(others.pop(0))
        forms = [None] * len(weights)
    else:
        quantized_x = tuple(as_nodes(others.pop(0)))
        fields = [others.pop(0) for _ in PackedArguments._fields]
        packed: PackedArguments[fx.Node] = PackedArguments._make(fields)
        weights = list(packed.codes)
        forms = [Quantization(weight, quantized_x) for weight in packed.weights()]
    biases, tile_tables, *lora_inputs = others
    has_lora = len(lora_inputs) == len(LoRAInputs._fields)
    results = {user.args[1]: user for user in node.users}
    if not len(results) == len(node.users) == len(weights):
        return []
    return [
        Linear(
            results[index],
            x=as_node(x),
            weight=weight,
            bias=as_nodes(biases)[index] if biases else None,
            tile_table=as_nodes(tile_tables)[index] if tile_tables else None,
            lora=LoRAInputs(*map(as_node, lora_inputs)) if has_lora else None,
            quantization=forms[index],
        )
        for index, weight in enumerate(weights)
    ]


def match_fused(node: fx.Node) -> Linear | None:
    """The linear that this node is, if it is a fused or a quantised op of one weight."""
    slices = slices_of(node)
    return slices[0] if len(slices) == 1 else None


def match_linear(node: fx.Node) -> Linear | None:
    """The linear that this node is, whether fused or plain."""
    return match_fused(node) or match_plain(node)


def match_base(result: fx.Node) -> Linear | None:
    """The linear without adapters that gives this node, whether plain or quantised."""
    if result.target is not operator.getitem:
        return match_plain(result)
    linear = match_fused(as_node(result.args[0]))
    return linear if linear and not linear.lora else None


def input_key(x: fx.Node) -> tuple[fx.Node, int]:
    """Identifies a linear's input: equal for one tensor, reshaped separately to the same width."""
    return as_node(skip_back(x, *RESHAPES)), int(value(x).shape[1])


def fused_arguments(linears: Sequence[Linear]) -> tuple[Argument, ...]:
    """The arguments of one op for linears with the same x and `lora`, and weights of one form."""
    first = linears[0]
    weights: tuple[Argument, ...] = ([linear.weight for linear in linears],)
    if first.quantization:
        packed = [linear.quantization.weight for linear in linears if linear.quantization]
        weights = (list(first.quantization.x), *PackedArguments.of(packed))
    biases = [linear.bias for linear in linears if linear.bias is not None]
    tile_tables = [linear.tile_table for linear in linears if linear.tile_table is not None]
    return first.x, *weights, biases, tile_tables, *(first.lora or ())


def replace_with_fused(linears: Sequence[Linear], before: fx.Node) -> None:
    """Compute linears with the same x and `lora` in one op, and erase what that leaves unused."""
    op = QUANTIZED_LINEAR if linears[0].quantization else FUSED_LINEAR
    results = {linear.result: value(linear.result) for linear in linears}
    replace_with_results(results, op, fused_arguments(linears), before)
