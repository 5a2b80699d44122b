"""Finds the part of a graph that lies between a router's linear and the routes to the experts."""

import operator

from torch import fx

from .nodes import aten
from .targets import EXPERT_ROUTES, FUSED_LINEAR, GATE_GEMM, LORA_EXPAND, QUANTIZED_LINEAR

_LINEARS = (FUSED_LINEAR, GATE_GEMM, QUANTIZED_LINEAR, aten.mm.default, aten.addmm.default)


def routing_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Every node that decides a route, back to the nearest linears, which are included."""
    found: dict[fx.Node, None] = {}
    pending = graph.find_nodes(op="call_function", target=EXPERT_ROUTES)
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            if node.target in (LORA_EXPAND, operator.getitem):
                pending.append(node.all_input_nodes[0])
            elif node.target not in _LINEARS:
                pending += node.all_input_nodes
    return list(found)


def router_linears(graph: fx.Graph) -> list[fx.Node]:
    """The linears whose outputs decide a route."""
    return [node for node in routing_nodes(graph) if node.target in _LINEARS]
