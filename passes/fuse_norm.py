"""rms_norm(a + b)  ->  add_rms_norm([a, b])

Inductor makes one kernel of this too, but ours may start before the GEMM ahead of it has ended.
"""

import operator
from typing import Any

import torch
from torch import fx

from ..ops import norm  # noqa: F401 (registers the ops)
from .linears import CONVERT, aten, erase_unused, value
from .matching import NoMatchError, fresh_value, match_norm, require, same_layout
from .outcome import Outcome

_WIDEST = 2**14
"""The kernel holds a row in registers."""


def fuse_norm(graph: fx.Graph) -> Outcome:
    outcome = Outcome()
    for rsqrt in graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        try:
            result = _result_of(rsqrt)
            x, weight, eps, offset = match_norm(result)
            *leading, width = value(x).shape
            require(sum(str(size) != "1" for size in leading) == 1, "its rows are not tokens")
            require(width <= _WIDEST, f"it is wider than {_WIDEST}")
        except NoMatchError as reason:
            outcome.miss(rsqrt, None, str(reason))
            continue
        args: Any = x.args
        is_sum = x.target is aten.add.Tensor and not x.kwargs
        is_sum = is_sum and all(isinstance(a, fx.Node) and same_layout(a, x) for a in args)
        # The sum comes from the op too, which must then precede whatever else reads it.
        with graph.inserting_before(x if is_sum else result):
            terms = list(args) if is_sum else [x]
            op = graph.call_function(
                torch.ops.compiled_lora.add_rms_norm.default, (terms, weight, eps, offset)
            )
            replaced = [result, x][: len(terms)]
            op.meta["val"] = [fresh_value(node) for node in replaced]
            for index, node in enumerate(replaced):
                output = graph.call_function(operator.getitem, (op, index))
                output.meta["val"] = op.meta["val"][index]
                node.replace_all_uses_with(output)
        for node in replaced:
            erase_unused(graph, node)
        outcome.rewrites += 1
    return outcome


def _result_of(rsqrt: fx.Node) -> fx.Node:
    """Two products on from here, and past the casts that follow each."""
    node = rsqrt
    for _ in range(2):
        users = list(node.users)
        require(len(users) == 1 and users[0].target is aten.mul.Tensor, "it is not an RMSNorm")
        node = users[0]
        if len(node.users) == 1 and (cast := next(iter(node.users))).target is CONVERT:
            is_widening = value(cast).dtype.itemsize > value(node).dtype.itemsize
            node = node if is_widening else cast
    return node
