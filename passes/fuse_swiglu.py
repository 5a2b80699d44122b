"""silu(gate) * up, for gate, up = fused_linear(x)  ->  fused_swiglu(x)

Neither half then goes to memory and back, where the card's table says that this pays.
"""

from typing import Any

import torch
from torch import fx

from .linears import CONVERT, FUSED, RESHAPES, aten, erase_unused, value
from .outcome import Outcome


def fuse_swiglu(graph: fx.Graph) -> Outcome:
    outcome = Outcome()
    for fused in graph.find_nodes(op="call_function", target=FUSED):
        args: Any = fused.args
        x, weights, biases, tiles, *shared = args
        if len(weights) != 2 or len(fused.users) != 2:
            continue
        for gate, up in (list(fused.users), list(fused.users)[::-1]):
            if product := _product(gate, up):
                break
        else:
            outcome.miss(fused, weights[0], "its outputs do not go to silu(gate) * up alone")
            continue
        order: Any = (gate.args[1], up.args[1])
        slices = [[items[i] for i in order] if items else [] for items in (weights, biases, tiles)]
        with graph.inserting_before(fused):
            op = graph.call_function(
                torch.ops.compiled_lora.fused_swiglu.default, (x, *slices, *shared)
            )
        op.meta["val"] = value(up)
        # The reshapes that led from `up` to the product now shape the result.
        shaped = _last_of(up, RESHAPES)
        up.replace_all_uses_with(op)
        product.replace_all_uses_with(op if shaped is up else shaped)
        for node in (product, up):
            erase_unused(graph, node)
        outcome.rewrites += 1
    return outcome


def _only_user(node: fx.Node | None, target: object) -> fx.Node | None:
    user = next(iter(node.users)) if node and len(node.users) == 1 else None
    return user if user and user.target is target and not user.kwargs else None


def _last_of(node: fx.Node, targets: tuple[object, ...]) -> fx.Node:
    """Follow a chain of these ops, while nothing else reads it."""
    while len(node.users) == 1 and next(iter(node.users)).target in targets:
        node = next(iter(node.users))
    return node


def _silu_of(x: fx.Node) -> fx.Node | None:
    """torch spells it x * sigmoid(x) or x / (exp(-x) + 1), by its version."""
    users = {user.target: user for user in x.users}
    if len(x.users) == 2 and (sigmoid := users.get(aten.sigmoid.default)):
        result = _only_user(sigmoid, aten.mul.Tensor)
        return result if result in x.users else None
    plus = _only_user(_only_user(users.get(aten.neg.default), aten.exp.default), aten.add.Tensor)
    result = _only_user(plus, aten.div.Tensor)
    if len(x.users) == 2 and plus and result and result.args == (x, plus) and plus.args[1] == 1:
        return result
    return None


def _product(gate: fx.Node, up: fx.Node) -> fx.Node | None:
    x, factor = _last_of(gate, (*RESHAPES, CONVERT)), _last_of(up, RESHAPES)
    if (silu := _silu_of(x)) is None or str(value(x).shape) != str(value(factor).shape):
        return None
    product = _only_user(_last_of(silu, (CONVERT,)), aten.mul.Tensor)
    if product and product is _only_user(factor, aten.mul.Tensor):
        alike = (value(product).dtype, value(gate).shape[1]) == (
            value(up).dtype,
            value(up).shape[1],
        )
        return product if alike else None
    return None
