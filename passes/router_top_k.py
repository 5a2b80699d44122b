"""A router's topk, and the softmax before it  ->  top_k

torch's is made for long rows: it launches a radix select and then a sort.
"""

from typing import Any

import torch
from torch import fx

from .linears import aten, erase_unused, value
from .matching import NoMatchError, arguments, require
from .outcome import Outcome
from .routers import routing_nodes


def router_top_k(graph: fx.Graph) -> Outcome:
    outcome = Outcome()
    for node in routing_nodes(graph):
        if node.target is not aten.topk.default:
            continue
        args: Any = node.args
        scores, k, dim, largest = (args + (-1, True)[len(args) - 2 :])[:4]
        if node.kwargs or value(scores).dim() != 2 or dim not in (-1, 1) or not largest:
            outcome.miss(node, None, "it does not take the largest of each row of a matrix")
        else:
            logits = _logits(scores)
            node.target = torch.ops.compiled_lora.top_k.default
            node.args = (logits or scores, k, logits is not None)
            erase_unused(graph, scores)
            outcome.rewrites += 1
    return outcome


def _logits(scores: fx.Node) -> Any:
    """x, if the scores are softmax(x) over its rows; otherwise None."""
    try:
        weights, total = arguments(scores, aten.div.Tensor)
        x, peak = arguments(*arguments(weights, aten.exp.default), aten.sub.Tensor)
        for reduced, op, source in (
            (total, aten.sum.dim_IntList, weights),
            (peak, aten.amax.default, x),
        ):
            require(arguments(reduced, op) in ((source, [-1], True), (source, [1], True)), "")
    except NoMatchError:
        return None
    return x
