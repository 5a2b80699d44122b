"""Moves an MLP's activation into the GEMM of its gate and up projections.

    silu(gate) * up, for gate, up = fused_linear(x)  ->  fused_swiglu(x)
    the same, for the halves of expert_linear(x)     ->  expert_swiglu(x)

Neither half then goes to memory and back, where the GPU's table says that this pays.
"""

import operator
from typing import NamedTuple

from torch import fx

from .linears import Linear, fused_arguments, slices_of
from .nodes import (
    CONVERT,
    RESHAPES,
    as_nodes,
    aten,
    erase_unused,
    fresh_value,
    same_shape,
    skip_forward,
    sole_call,
    value,
)
from .outcome import Outcome
from .targets import EXPERT_LINEAR, EXPERT_SWIGLU, FUSED_SWIGLU, QUANTIZED_SWIGLU


class _SwiGLU(NamedTuple):
    """The two slices of a fused linear, and the `product` of their results, silu(gate) * up."""

    gate: Linear
    up: Linear
    product: fx.Node


def fuse_swiglu(graph: fx.Graph) -> Outcome:
    """Replace each fused linear of two weights whose outputs go only to a SwiGLU."""
    outcome = Outcome()
    for fused in list(graph.nodes):
        slices = slices_of(fused)
        if len(slices) != 2:
            continue
        first, second = slices
        swiglu = _match(gate=first, up=second) or _match(gate=second, up=first)
        if swiglu is None:
            outcome.miss(fused, first.weight, "its outputs do not go to silu(gate) * up alone")
        else:
            _rewrite(graph, fused, swiglu)
            outcome.rewrites += 1
    for experts in graph.find_nodes(op="call_function", target=EXPERT_LINEAR):
        if product := _product_of_halves(experts):
            experts.target = EXPERT_SWIGLU
            experts.meta["val"] = fresh_value(product)
            product.replace_all_uses_with(experts)
            erase_unused(product)
            outcome.rewrites += 1
    return outcome


def _product_of_halves(experts: fx.Node) -> fx.Node | None:
    """silu(first half) * second half, if that is all that reads the experts' output."""
    split = sole_call(experts, aten.split.Tensor)
    num_tables = len(as_nodes(experts.args[5]))
    if split is None or split.args[2:] not in ((-1,), (1,)) or num_tables not in (0, 2):
        return None
    halves = {half.args[1]: half for half in split.users}
    if len(split.users) != 2 or len(split.meta["val"]) != 2 or halves.keys() != {0, 1}:
        return None
    product = _gated_product(halves[0], halves[1])
    return product if product and same_shape(product, halves[1]) else None


def _rewrite(graph: fx.Graph, fused: fx.Node, swiglu: _SwiGLU) -> None:
    up, product = swiglu.up.result, swiglu.product
    arguments = fused_arguments([swiglu.gate, swiglu.up])
    with graph.inserting_before(fused):
        if swiglu.up.quantization:
            results = graph.call_function(QUANTIZED_SWIGLU, arguments)
            results.meta["val"] = [value(up)]
            op = graph.call_function(operator.getitem, (results, 0))
        else:
            op = graph.call_function(FUSED_SWIGLU, arguments)
    op.meta["val"] = value(up)
    # The reshapes that led from `up` to the product now shape the result.
    shaped = skip_forward(up, *RESHAPES)
    up.replace_all_uses_with(op)
    product.replace_all_uses_with(op if shaped is up else shaped)
    for node in (product, up):
        erase_unused(node)


def _match(gate: Linear, up: Linear) -> _SwiGLU | None:
    product = _gated_product(gate.result, up.result)
    return _SwiGLU(gate, up, product) if product else None


def _gated_product(gate: fx.Node, up: fx.Node) -> fx.Node | None:
    """The node that is silu(gate) * up, if nothing else reads either."""
    x = skip_forward(gate, *RESHAPES, CONVERT)
    factor = skip_forward(up, *RESHAPES)
    silu = _silu_of(x)
    if silu is None or not same_shape(x, factor):
        return None
    product = sole_call(skip_forward(silu, CONVERT), aten.mul.Tensor)
    if product is None or product is not sole_call(factor, aten.mul.Tensor):
        return None
    is_same_width = value(gate).shape[1] == value(up).shape[1]
    return product if value(product).dtype == value(up).dtype and is_same_width else None


def _silu_of(x: fx.Node) -> fx.Node | None:
    """The node that is silu(x), if nothing else reads x.

    torch spells it x * sigmoid(x) or x / (exp(-x) + 1), by its version.
    """
    if len(x.users) != 2:
        return None
    users = {user.target: user for user in x.users}
    if sigmoid := users.get(aten.sigmoid.default):
        product = sole_call(sigmoid, aten.mul.Tensor)
        return product if product in x.users else None
    exp = sole_call(users.get(aten.neg.default), aten.exp.default)
    denominator = sole_call(exp, aten.add.Tensor)
    quotient = sole_call(denominator, aten.div.Tensor)
    if denominator and quotient and quotient.args == (x, denominator) and denominator.args[1] == 1:
        return quotient
    return None
