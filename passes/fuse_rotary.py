"""The norms of q and k, RoPE, and the two writes to the KV cache  ->  rotate_and_cache"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ops import norm  # noqa: F401 (registers the ops)
from .linears import aten, erase_unused, value
from .matching import NoMatchError, arguments, fresh_value, match_norm, require
from .outcome import Outcome


class _Rotation(NamedTuple):
    x: fx.Node
    weight: list[fx.Node]
    shared: tuple[Any, ...]
    """cos, sin, and the norm's eps and offset."""


def fuse_rotary(graph: fx.Graph) -> Outcome:
    outcome = Outcome()
    if writes := graph.find_nodes(op="call_function", target=aten.copy_.default):
        try:
            _rewrite(graph, writes)
            outcome.rewrites += 1
        except NoMatchError as reason:
            outcome.miss(writes[0], None, str(reason))
    return outcome


def _rewrite(graph: fx.Graph, writes: list[fx.Node]) -> None:
    """A piece ends at attention, so it writes each cache once, and q is among its results."""
    require(len(writes) == 2, "the piece does not write just keys and values")
    puts = [arguments(write.args[1], aten.index_put.default) for write in writes]
    require(all(len(put) == 3 for put in puts), "it accumulates into a cache")
    # The keys are the one of the two that is computed.
    puts.sort(key=lambda put: _heads_first(put[2]).target is aten.permute.default)
    (keys, slots, new_keys), (values, value_slots, new_values) = puts
    require(slots == value_slots and len(slots) == 1, "keys and values go to different slots")
    require(slots[0].op == "placeholder", "its slots are computed in the graph")
    require(len(keys.users) == len(values.users) == 2, "something else reads a cache")
    k, v = _match_rotation(new_keys), _tokens_first(_heads_first(new_values))
    queries = {}
    for result in graph.output_node().all_input_nodes:
        with contextlib.suppress(NoMatchError):
            queries[result] = _match_rotation(result)
    require(len(queries) == 1, "its queries are not rotated as its keys are")
    ((result, q),) = queries.items()
    require(q.shared == k.shared and len(q.weight) == len(k.weight), "q and k are treated unalike")
    require(len({value(n).dtype for n in (q.x, k.x, v, keys, result)}) == 1, "its dtypes differ")

    cos, sin, *numbers = q.shared
    with graph.inserting_before(graph.output_node()):
        op = graph.call_function(
            torch.ops.compiled_lora.rotate_and_cache.default,
            (q.x, k.x, v, cos, sin, keys, values, slots[0], q.weight, k.weight, *numbers),
        )
    op.meta["val"] = fresh_value(result)
    graph.output_node().replace_input_with(result, op)
    for node in (*writes, result):
        erase_unused(graph, node)


def _heads_first(node: fx.Node) -> Any:
    """The [1, heads, T, D] tensor that the model handed to attention."""
    while node.target is aten.clone.default:
        node = node.all_input_nodes[0]
    heads, order = arguments(node, aten.permute.default)
    whole, *index = arguments(heads, aten.select.int)
    require((list(order), index) == ([1, 0, 2], [0, 0]), "its axes are in another order")
    return whole


def _tokens_first(node: fx.Node) -> Any:
    x, order = arguments(node, aten.permute.default)
    require(list(order) == [0, 2, 1, 3], "its axes are in another order")
    return x


def _match_rotation(node: fx.Node) -> _Rotation:
    straight, turned = arguments(_heads_first(node), aten.add.Tensor)
    (x, cos), (swapped, sin) = (arguments(term, aten.mul.Tensor) for term in (straight, turned))
    halves, *axis = arguments(swapped, aten.cat.default)
    require(len(halves) == 2 and axis in ([-1], [3]), "it is not rotated by halves")
    width = value(x).shape[-1]
    high = arguments(*arguments(halves[0], aten.neg.default), aten.slice.Tensor)
    low = arguments(halves[1], aten.slice.Tensor)
    is_high = len(high) == 4 and high[:3] == (x, 3, width / 2) and high[3] >= width
    require(is_high and low == (x, 3, 0, width // 2), "it is not rotated by halves")
    angles = [arguments(factor, aten.unsqueeze.default) for factor in (cos, sin)]
    x = _tokens_first(x)
    shape = str([1, value(x).shape[1], width])
    is_shared = all(axis == 1 and str(list(value(a).shape)) == shape for a, axis in angles)
    require(is_shared, "its angles are not one row for each token")
    try:
        x, weight, eps, offset = match_norm(x)
    except NoMatchError:
        weight, eps, offset = [], 0.0, 0.0
    return _Rotation(x, weight, (angles[0][0], angles[1][0], eps, offset))
