"""Finds the part of a graph that lies between a router's linear and the routes to the experts."""

import operator

import torch
from torch import fx

from ..ops import experts  # noqa: F401 (registers the ops)
from .linears import EXPAND, FUSED, GATE, QUANTIZED
from .nodes import aten

ROUTES = torch.ops.compiled_lora.expert_routes.default
_LINEARS = (FUSED, GATE, QUANTIZED, aten.mm.default, aten.addmm.default)


def routing_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Every node that decides a route, back to the nearest linears, which are included."""
    found: dict[fx.Node, None] = {}
    pending = graph.find_nodes(op="call_function", target=ROUTES)
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            if node.target in (EXPAND, operator.getitem):
                pending.append(node.all_input_nodes[0])
            elif node.target not in _LINEARS:
                pending += node.all_input_nodes
    return list(found)


def router_linears(graph: fx.Graph) -> list[fx.Node]:
    """The linears whose outputs decide a route."""
    return [node for node in routing_nodes(graph) if node.target in _LINEARS]
