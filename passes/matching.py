"""Reads a graph backwards from a node. A pattern that does not hold raises `NoMatchError`."""

from typing import Any, NamedTuple

import torch
from torch import fx

from .linears import CONVERT, RESHAPES, aten, value


class NoMatchError(Exception):
    """Says which op was expected."""


def arguments(node: object, *targets: object) -> Any:
    if not isinstance(node, fx.Node) or node.target not in targets or node.kwargs:
        found = getattr(node, "target", node)
        raise NoMatchError(f"it has {found} where the pattern has {targets[0]}")
    return node.args


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoMatchError(otherwise)


def before(node: Any, *targets: object) -> Any:
    """Step back over any run of these ops."""
    while isinstance(node, fx.Node) and node.target in targets:
        node = node.args[0]
    return node


def same_layout(a: fx.Node, b: fx.Node) -> bool:
    return (str(value(a).shape), value(a).dtype) == (str(value(b).shape), value(b).dtype)


class Norm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (weight + offset), with `weight` as `ops.norm` takes it."""

    x: fx.Node
    weight: list[fx.Node]
    eps: float
    offset: float


def match_norm(result: fx.Node) -> Norm:
    factors = [before(arg, CONVERT) for arg in arguments(before(result, CONVERT), aten.mul.Tensor)]
    scaled, gain = (
        factors if getattr(factors[0], "target", None) is aten.mul.Tensor else factors[::-1]
    )
    x, scale = arguments(scaled, aten.mul.Tensor)
    mean, eps = arguments(*arguments(scale, aten.rsqrt.default), aten.add.Tensor)
    squares, *over = arguments(mean, aten.mean.dim)
    require(arguments(squares, aten.pow.Tensor_Scalar) == (x, 2), "it is not a mean of squares")
    require(over == [[-1], True] and isinstance(eps, float), "it is not over the last axis")
    x, offset = x.args[0] if x.target is CONVERT else x, 0.0
    if getattr(gain, "target", None) is aten.add.Tensor:
        gain, offset = arguments(gain, aten.add.Tensor)
        require(isinstance(offset, int | float), "its weight is computed in the graph")
    weight = _match_weight(before(gain, CONVERT, *RESHAPES))
    require(same_layout(x, result), "it changes the dtype or the shape")
    is_along_last = value(weight[0]).shape == value(gain).shape[-1:] == value(x).shape[-1:]
    require(is_along_last, "its weight is not for the last axis")
    return Norm(x, weight, eps, float(offset))


def _match_weight(gain: Any) -> list[fx.Node]:
    """A parameter, or the model layer's choice between it and each row's adapter's."""
    inputs = [gain]
    if getattr(gain, "target", None) is aten.where.self:
        is_saved, saved, shared = gain.args
        windows, _ = arguments(before(saved, CONVERT), aten.index.Tensor)
        pool = before(arguments(windows, aten.unfold.default)[0], *RESHAPES)
        start = before(arguments(is_saved, aten.ge.Scalar)[0], *RESHAPES)
        has_tile, starts, _ = arguments(start, aten.where.self)
        tiles, *_ = arguments(arguments(starts, aten.index.Tensor)[0], aten.select.int)
        inputs = [shared, tiles, pool, arguments(has_tile, aten.gt.Scalar)[0]]
    is_input = (isinstance(node, fx.Node) and node.op == "placeholder" for node in inputs)
    require(all(is_input), "its weight is computed in the graph")
    return inputs


def fresh_value(like: fx.Node, dtype: torch.dtype | None = None) -> torch.Tensor:
    """What an op that allocates its result gives in place of this node."""
    with value(like).fake_mode:
        result: torch.Tensor = value(like).new_empty(value(like).shape, dtype=dtype)
    return result
