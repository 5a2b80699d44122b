"""Chooses each token's experts in one small kernel.

    a router's topk, the softmax before it and a division by its sum  ->  top_k
    that, and the expert_routes of its indices                        ->  route_top_k

torch's topk is made for long rows: it launches a radix select and then a sort.
"""

import operator
from typing import cast

from torch import fx

from .matching import NoMatchError, arguments, operand
from .nodes import as_node, aten, erase_unused, value
from .outcome import Outcome
from .routers import routing_nodes
from .targets import EXPERT_ROUTES, ROUTE_TOP_K, TOP_K

_EACH_ROW = ([[-1], True], [[1], True])
"""A reduction's axes, and keepdim."""


def router_top_k(graph: fx.Graph) -> Outcome:
    """Replace each `topk` that decides a route."""
    outcome = Outcome()
    for node in routing_nodes(graph):
        if node.target is not aten.topk.default:
            continue
        scores = as_node(node.args[0])
        k = node.args[1]
        dim = node.args[2] if len(node.args) > 2 else -1
        largest = node.args[3] if len(node.args) > 3 else True
        if node.kwargs or value(scores).dim() != 2 or dim not in (-1, 1) or not largest:
            outcome.miss(node, None, "it does not take the largest of each row of a matrix")
        else:
            logits = _logits(scores)
            node.target = TOP_K
            node.args = (logits or scores, k, logits is not None, _absorb_division(graph, node))
            erase_unused(scores)
            _absorb_routes(node)
            outcome.rewrites += 1
    return outcome


def _result(node: fx.Node, index: int) -> fx.Node | None:
    """The one node that takes this result of an op."""
    found = [u for u in node.users if u.target is operator.getitem and u.args[1] == index]
    return found[0] if len(found) == 1 else None


def _absorb_division(graph: fx.Graph, top_k: fx.Node) -> bool:
    """Drop a division of the values by their sum, if nothing else reads them. Says if it did."""
    values = _result(top_k, 0)
    if values is None or len(values.users) != 2:
        return False
    total, quotient = sorted(values.users)
    try:
        is_normalized = arguments(quotient, aten.div.Tensor) == (values, total)
        is_normalized &= list(arguments(total, aten.sum.dim_IntList)[1:]) in _EACH_ROW
    except NoMatchError:
        return False
    if not is_normalized or len(total.users) > 1:
        return False
    quotient.replace_all_uses_with(values)
    graph.erase_node(quotient)
    graph.erase_node(total)
    return True


def _absorb_routes(top_k: fx.Node) -> None:
    """Have the op make the routes too, if they are for its indices as they are."""
    indices = _result(top_k, 1)
    experts = value(as_node(top_k.args[0])).shape[1]
    readers = indices.users if indices else ()
    routes = next((user for user in readers if user.target is EXPERT_ROUTES), None)
    if routes is None or str(routes.args[1]) != str(experts):
        return
    top_k.target = ROUTE_TOP_K
    top_k.meta["val"] = (*top_k.meta["val"], *routes.meta["val"])
    for result in list(routes.users):
        result.args = (top_k, 2 + cast(int, result.args[1]))
    erase_unused(routes)


def _logits(scores: fx.Node) -> fx.Node | None:
    """x, if the scores are softmax(x) over its rows; otherwise None."""
    try:
        weights, total = arguments(scores, aten.div.Tensor)
        x, maximum = arguments(operand(weights, aten.exp.default), aten.sub.Tensor)
        summed, *sum_over = arguments(total, aten.sum.dim_IntList)
        searched, *maximum_over = arguments(maximum, aten.amax.default)
    except NoMatchError:
        return None
    is_over_rows = sum_over in _EACH_ROW and maximum_over in _EACH_ROW
    return as_node(x) if summed is weights and searched is x and is_over_rows else None
