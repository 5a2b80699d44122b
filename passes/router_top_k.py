"""Chooses each token's experts in one small kernel.

    a router's topk, and the softmax before it  ->  top_k

torch's topk is made for long rows: it launches a radix select and then a sort.
"""

import torch
from torch import fx

from .matching import NoMatchError, arguments, operand
from .nodes import as_node, aten, erase_unused, value
from .outcome import Outcome
from .routers import routing_nodes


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
            node.target = torch.ops.compiled_lora.top_k.default
            node.args = (logits or scores, k, logits is not None)
            erase_unused(graph, scores)
            outcome.rewrites += 1
    return outcome


def _logits(scores: fx.Node) -> fx.Node | None:
    """x, if the scores are softmax(x) over its rows; otherwise None."""
    try:
        weights, total = arguments(scores, aten.div.Tensor)
        x, maximum = arguments(operand(weights, aten.exp.default), aten.sub.Tensor)
        summed, *sum_over = arguments(total, aten.sum.dim_IntList)
        searched, *maximum_over = arguments(maximum, aten.amax.default)
    except NoMatchError:
        return None
    each_row = ([[-1], True], [[1], True])  # the axes, and keepdim
    is_over_rows = sum_over in each_row and maximum_over in each_row
    return as_node(x) if summed is weights and searched is x and is_over_rows else None
