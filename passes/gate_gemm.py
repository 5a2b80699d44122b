"""Gives a router's linear, which has few outputs, kernels of its own.

    a linear that leads to expert_routes  ->  gate_gemm

If the model upcasts the logits before anything else reads them, the op gives float32 at once.
"""

import torch
from torch import fx

from .linears import match_linear
from .nodes import CONVERT, aten, erase_unused, fresh_value, value
from .outcome import Outcome
from .routers import router_linears
from .targets import GATE_GEMM


def gate_gemm(graph: fx.Graph) -> Outcome:
    """Replace the linear of each router."""
    outcome = Outcome()
    for node in router_linears(graph):
        linear = match_linear(node)
        if linear is None or linear.quantization:
            outcome.miss(node, None, "it leads to the experts' routes, but is not a plain linear")
            continue
        logits = linear.result
        dtype = torch.float32 if all(map(_is_upcast, _readers(logits))) else value(logits).dtype
        tile_tables = [linear.tile_table] if linear.tile_table else []
        adapters = (tile_tables, *(linear.lora or ()))
        with graph.inserting_before(node):
            gate = graph.call_function(
                GATE_GEMM, (linear.x, linear.weight, linear.bias, dtype, *adapters)
            )
        gate.meta["val"] = value(logits)
        logits.replace_all_uses_with(gate)
        erase_unused(logits)
        _retype(gate, dtype)
        outcome.rewrites += 1
    return outcome


def _is_upcast(node: fx.Node) -> bool:
    return node.target is CONVERT and node.args[1] is torch.float32


def _is_reshape(node: fx.Node) -> bool:
    return node.target in (aten.view.default, aten.reshape.default)


def _readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that read this one's numbers, directly or through reshapes."""
    readers = []
    for user in node.users:
        readers += _readers(user) if _is_reshape(user) else [user]
    return readers


def _retype(node: fx.Node, dtype: torch.dtype) -> None:
    """Record a new dtype for a node and for its reshapes, and drop the casts that it makes idle."""
    node.meta["val"] = fresh_value(node, dtype)
    for user in list(node.users):
        if _is_reshape(user):
            _retype(user, dtype)
        elif _is_upcast(user) and dtype is torch.float32:  # Inductor would launch a copy for it
            user.replace_all_uses_with(node)
            node.graph.erase_node(user)
