"""Makes one op of an RMSNorm and the residual sum before it.

    rms_norm(a + b)  ->  add_rms_norm([a, b])

Inductor makes one kernel of this too, but ours may start before the GEMM ahead of it has ended.
"""

import operator

import torch
from torch import fx

from ..ops import norm as norm_ops  # noqa: F401 (registers the op)
from .matching import NoMatchError, require
from .nodes import CONVERT, aten, erase_unused, fresh_value, only_user, same_shape_and_dtype, value
from .norms import Norm, match_norm
from .outcome import Outcome

_ADD_RMS_NORM = torch.ops.compiled_lora.add_rms_norm.default
_MAX_WIDTH = 2**14
"""The kernel holds a row in registers."""


def fuse_norm(graph: fx.Graph) -> Outcome:
    """Replace each RMSNorm over rows of tokens, with its residual sum if it has one."""
    outcome = Outcome()
    for rsqrt in graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        try:
            result = _result_of(rsqrt)
            norm = match_norm(result)
            *leading, width = value(norm.x).shape
            rows = [str(size) for size in leading if str(size) != "1"]
            require(len(rows) == 1 and "*" not in rows[0], "its rows are not tokens")
            require(width <= _MAX_WIDTH, f"it is wider than {_MAX_WIDTH}")
        except NoMatchError as reason:
            outcome.miss(rsqrt, None, str(reason))
        else:
            _rewrite(graph, norm, result)
            outcome.rewrites += 1
    return outcome


def _rewrite(graph: fx.Graph, norm: Norm, result: fx.Node) -> None:
    is_sum = _is_residual_sum(norm.x)
    terms = list(norm.x.args) if is_sum else [norm.x]
    replaced = [result, norm.x] if is_sum else [result]
    weight = norm.weight.to_list()
    # The sum comes from the op too, which must then precede whatever else reads it.
    with graph.inserting_before(norm.x if is_sum else result):
        op = graph.call_function(_ADD_RMS_NORM, (terms, weight, norm.eps, norm.offset))
        op.meta["val"] = [fresh_value(node) for node in replaced]
        for index, node in enumerate(replaced):
            output = graph.call_function(operator.getitem, (op, index))
            output.meta["val"] = op.meta["val"][index]
            node.replace_all_uses_with(output)
    for node in replaced:
        erase_unused(graph, node)


def _is_residual_sum(x: fx.Node) -> bool:
    """Whether x is a plain sum of two tensors, with no broadcast or change of dtype."""
    if x.target is not aten.add.Tensor or x.kwargs:
        return False
    return all(isinstance(term, fx.Node) and same_shape_and_dtype(term, x) for term in x.args)


def _result_of(rsqrt: fx.Node) -> fx.Node:
    """Where a norm would end: two products after its rsqrt, and past any cast down after each."""
    node = rsqrt
    for _ in range(2):
        product = only_user(node)
        if product is None or product.target is not aten.mul.Tensor:
            raise NoMatchError("it is not an RMSNorm")
        node = product
        cast = only_user(product)
        if cast is not None and cast.target is CONVERT:
            is_widening = value(cast).dtype.itemsize > value(product).dtype.itemsize
            node = product if is_widening else cast
    return node
