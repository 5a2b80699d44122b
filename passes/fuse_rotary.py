"""Makes one op of all that lies between the q, k and v projections and attention.

    the norms of q and k, RoPE, and the two writes to the KV cache  ->  rotate_and_cache

One kernel then does it all, and may start before the GEMM ahead of it has ended. For an FP8
cache, it takes in `quantize_kv` too.
"""

import contextlib
import operator
from typing import NamedTuple, cast

from torch import fx
from torch.fx.node import Argument

from ..ops.layout import NormWeight
from .matching import NoMatchError, arguments, operand, require
from .nodes import (
    as_ints,
    as_node,
    as_nodes,
    aten,
    calls,
    erase_unused,
    fresh_value,
    is_input,
    skip_back,
    value,
)
from .norms import match_norm
from .outcome import Outcome
from .targets import QUANTIZE_KV, ROTATE_AND_CACHE

_HEAD_AXIS = 3
"""The axis along one head, in [1, heads, T, D]."""


class _CacheWrite(NamedTuple):
    """A write to the keys or the values: cache[indices] = rows."""

    cache: fx.Node
    indices: list[fx.Node]
    rows: fx.Node
    kv_scales: fx.Node | None = None
    """For an FP8 cache: what the rows are quantised with on their way."""


class _Rotation(NamedTuple):
    """RoPE of the queries or the keys, after an RMSNorm over each head if there is a weight."""

    x: fx.Node
    cos: fx.Node
    sin: fx.Node
    weight: NormWeight[fx.Node] | None = None
    eps: float = 0.0
    offset: float = 0.0

    @property
    def norm_form(self) -> tuple[bool, float, float] | None:
        """All of the norm but its tensors, or None if there is no norm."""
        if self.weight is None:
            return None
        return self.weight.overrides is not None, self.eps, self.offset


def fuse_rotary(graph: fx.Graph) -> Outcome:
    """Replace the RoPE and the cache writes of a piece that has them."""
    outcome = Outcome()
    if copies := graph.find_nodes(op="call_function", target=aten.copy_.default):
        try:
            _rewrite(graph, copies)
            outcome.rewrites += 1
        except NoMatchError as reason:
            outcome.miss(copies[0], None, str(reason))
    return outcome


def _rewrite(graph: fx.Graph, copies: list[fx.Node]) -> None:
    """Match and replace. A piece ends at attention, so q is among its results."""
    keys, values = _match_cache_writes(copies)
    k = _match_rotation(keys.rows)
    v = _tokens_first(_heads_first(values.rows))
    result, q = _match_queries(graph)
    require(_are_alike(q, k), "q and k are treated unalike")
    dtypes = {value(node).dtype for node in (q.x, k.x, v, keys.rows, values.rows, result)}
    require(len(dtypes) == 1, "its dtypes differ")

    require(all(value(w.cache).is_contiguous() for w in (keys, values)), "a cache has gaps")
    require(value(k.x).shape == value(v).shape, "its keys and values differ in size")

    (slots,) = keys.indices
    tensors = (q.x, k.x, v, q.cos, q.sin, keys.cache, values.cache, slots)
    weights = [weight.to_list() if weight else [] for weight in (q.weight, k.weight)]
    with graph.inserting_before(graph.output_node()):
        op = graph.call_function(
            ROTATE_AND_CACHE, (*tensors, *weights, q.eps, q.offset, keys.kv_scales)
        )
    op.meta["val"] = fresh_value(result)
    graph.output_node().replace_input_with(result, op)
    for node in (*copies, result):
        erase_unused(node)


def _match_cache_writes(copies: list[fx.Node]) -> tuple[_CacheWrite, _CacheWrite]:
    """The write to the keys, then to the values. Each is an `index_put` that is copied back."""
    require(len(copies) == 2, "the piece does not write just keys and values")
    puts = [arguments(copy.args[1], aten.index_put.default) for copy in copies]
    require(all(len(put) == 3 for put in puts), "it accumulates into a cache")
    writes = [_CacheWrite(as_node(cache), as_nodes(at), as_node(rows)) for cache, at, rows in puts]
    is_quantized = any(calls(write.rows, operator.getitem) for write in writes)
    keys, values = _before_quantizing(writes) if is_quantized else sorted(writes, key=_is_values)
    has_same_slots = keys.indices == values.indices and len(keys.indices) == 1
    require(has_same_slots, "keys and values go to different slots")
    require(is_input(keys.indices[0]), "its slots are computed in the graph")
    require(len(keys.cache.users) == len(values.cache.users) == 2, "something else reads a cache")
    return keys, values


def _is_values(write: _CacheWrite) -> bool:
    """The keys are the one of the two that is computed. The values are only transposed."""
    return _heads_first(write.rows).target is aten.permute.default


def _before_quantizing(writes: list[_CacheWrite]) -> list[_CacheWrite]:
    """The writes of one `quantize_kv`'s results, the keys' first, with the rows that it takes."""
    by_result = {arguments(write.rows, operator.getitem): write for write in writes}
    op = writes[0].rows.args[0]
    k, v, kv_scales = map(as_node, arguments(op, QUANTIZE_KV))
    require(by_result.keys() == {(op, 0), (op, 1)}, "its keys and values are quantised apart")
    require(is_input(kv_scales), "its scales are computed in the graph")
    return [
        by_result[op, index]._replace(rows=rows, kv_scales=kv_scales)
        for index, rows in enumerate((k, v))
    ]


def _match_queries(graph: fx.Graph) -> tuple[fx.Node, _Rotation]:
    """The one result of the graph that is rotated, and its rotation."""
    rotated = []
    for result in graph.output_node().all_input_nodes:
        with contextlib.suppress(NoMatchError):
            rotated.append((result, _match_rotation(result)))
    require(len(rotated) == 1, "its queries are not rotated as its keys are")
    return rotated[0]


def _are_alike(q: _Rotation, k: _Rotation) -> bool:
    """Whether q and k agree in all that the op takes only once."""
    has_same_angles = q.cos is k.cos and q.sin is k.sin
    return has_same_angles and q.norm_form == k.norm_form


def _heads_first(rows: fx.Node) -> fx.Node:
    """The [1, heads, T, D] tensor that the model handed to attention, given its [T, heads, D]."""
    heads, order = arguments(skip_back(rows, aten.clone.default), aten.permute.default)
    whole, *index = arguments(heads, aten.select.int)
    require(as_ints(order) == [1, 0, 2] and index == [0, 0], "its axes are in another order")
    return as_node(whole)


def _tokens_first(heads_first: Argument) -> fx.Node:
    """The [1, T, heads, D] tensor that the model transposed to [1, heads, T, D]."""
    x, order = arguments(heads_first, aten.permute.default)
    require(as_ints(order) == [0, 2, 1, 3], "its axes are in another order")
    return as_node(x)


def _match_rotation(rows: fx.Node) -> _Rotation:
    """The x * cos + rotate_half(x) * sin that gives these rows, and x's norm if it has one."""
    cos_term, sin_term = arguments(_heads_first(rows), aten.add.Tensor)
    heads, cos = arguments(cos_term, aten.mul.Tensor)
    rotated, sin = arguments(sin_term, aten.mul.Tensor)
    _require_rotate_half(rotated, as_node(heads))
    cos, cos_axis = arguments(cos, aten.unsqueeze.default)
    sin, sin_axis = arguments(sin, aten.unsqueeze.default)
    x = _tokens_first(heads)
    _, tokens, _, width = value(x).shape
    for angles, axis in ((cos, cos_axis), (sin, sin_axis)):
        has_shape = str(list(value(as_node(angles)).shape)) == str([1, tokens, width])
        require(axis == 1 and has_shape, "its angles are not one row for each token")
    try:
        norm = match_norm(x)
    except NoMatchError:
        return _Rotation(x, as_node(cos), as_node(sin))
    return _Rotation(norm.x, as_node(cos), as_node(sin), norm.weight, norm.eps, norm.offset)


def _require_rotate_half(rotated: Argument, x: fx.Node) -> None:
    """Give up unless `rotated` is cat(-x[D / 2 :], x[: D / 2]), along each head."""
    reason = "it is not rotated by halves"
    joined, *axis = arguments(rotated, aten.cat.default)
    halves = as_nodes(joined)
    require(len(halves) == 2 and axis in ([-1], [_HEAD_AXIS]), reason)
    width = value(x).shape[-1]
    high = arguments(operand(halves[0], aten.neg.default), aten.slice.Tensor)
    low = arguments(halves[1], aten.slice.Tensor)
    require(len(high) == 4, reason)
    source, dim, start, stop = high
    require((source, dim, start) == (x, _HEAD_AXIS, width / 2) and cast(int, stop) >= width, reason)
    require(low == (x, _HEAD_AXIS, 0, width // 2), reason)
