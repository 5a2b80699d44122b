"""Makes one op of an RMSNorm and the residual sum before it.

    rms_norm(a + b)  ->  add_rms_norm([a, b])

If b is the weighted sum of each token's experts, the op adds that up too.
Inductor makes one kernel of this too, but ours may start before the GEMM ahead of it has ended.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx
from torch.fx.node import Argument

from .matching import NoMatchError, arguments, require
from .nodes import (
    CONVERT,
    RESHAPES,
    as_node,
    aten,
    fresh_value,
    only_user,
    replace_with_results,
    same_shape_and_dtype,
    skip_back,
    value,
)
from .norms import Norm, match_norm
from .outcome import Outcome
from .targets import ADD_RMS_NORM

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
            require(_are_tokens(leading), "its rows are not tokens")
            require(width <= _MAX_WIDTH, f"it is wider than {_MAX_WIDTH}")
        except NoMatchError as reason:
            outcome.miss(rsqrt, None, str(reason))
        else:
            _rewrite(norm, result)
            outcome.rewrites += 1
    return outcome


def _are_tokens(sizes: Sequence[int | torch.SymInt]) -> bool:
    """Whether one size alone is not 1, and is no multiple of the number of tokens."""
    longer = [size for size in sizes if not (isinstance(size, int) and size == 1)]
    return len(longer) == 1 and (isinstance(longer[0], int) or longer[0].node.expr.is_Symbol)


def _rewrite(norm: Norm, result: fx.Node) -> None:
    is_sum = _is_residual_sum(norm.x)
    terms = list(norm.x.args) if is_sum else [norm.x]
    replaced = [result, norm.x] if is_sum else [result]
    mixture: tuple[fx.Node, ...] = ()
    if is_sum and (weighted := _weighted_sum(norm.x.args[1])):
        terms[1], mixture = weighted.pairs, (weighted.weights,)
    operands = (terms, norm.weight.to_list(), norm.eps, norm.offset, *mixture)
    results = {node: fresh_value(node) for node in replaced}
    # The sum comes from the op too, which must then precede whatever else reads it.
    replace_with_results(results, ADD_RMS_NORM, operands, before=norm.x if is_sum else result)


def _is_residual_sum(x: fx.Node) -> bool:
    """Whether x is a plain sum of two tensors, with no broadcast or change of dtype."""
    if x.target is not aten.add.Tensor or x.kwargs:
        return False
    return all(isinstance(term, fx.Node) and same_shape_and_dtype(term, x) for term in x.args)


class _WeightedSum(NamedTuple):
    """Each token's sum of its rows of `pairs`, [T, k, H], times `weights`, [T, k]."""

    pairs: fx.Node
    weights: fx.Node


def _weighted_sum(term: Argument) -> _WeightedSum | None:
    try:
        product, *over = arguments(skip_back(term, CONVERT, *RESHAPES), aten.sum.dim_IntList)
        pairs, factors = arguments(product, aten.mul.Tensor)
        weights, axis = arguments(factors, aten.unsqueeze.default)
    except NoMatchError:
        return None
    # Inductor would not round the weights on their way either.
    found = _WeightedSum(as_node(skip_back(pairs, CONVERT)), as_node(skip_back(weights, CONVERT)))
    *leading, width = map(str, value(found.pairs).shape)
    is_by_pair = leading == list(map(str, value(found.weights).shape)) and len(leading) == 2
    is_by_token = width == str(value(as_node(term)).shape[-1])
    return found if over == [[1]] and axis in (2, -1) and is_by_pair and is_by_token else None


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
