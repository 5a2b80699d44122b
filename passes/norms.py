"""Recognises an RMSNorm in an ATen graph."""

from typing import NamedTuple, cast

from torch import fx
from torch.fx.node import Argument

from ..ops.layout import NormOverrides, NormWeight
from .matching import arguments, operand, require
from .nodes import (
    CONVERT,
    RESHAPES,
    as_node,
    aten,
    calls,
    is_input,
    same_shape_and_dtype,
    skip_back,
    value,
)


class Norm(NamedTuple):
    """An RMSNorm in a graph: x / sqrt(mean(x^2) + eps) * (weight + offset)."""

    x: fx.Node
    weight: NormWeight[fx.Node]
    eps: float
    offset: float


def match_norm(result: fx.Node) -> Norm:
    """The RMSNorm over the last axis that gives `result`."""
    factors = arguments(skip_back(result, CONVERT), aten.mul.Tensor)
    normalised, gain = (skip_back(factor, CONVERT) for factor in factors)
    if not calls(normalised, aten.mul.Tensor):
        normalised, gain = gain, normalised

    x, scale = map(as_node, arguments(normalised, aten.mul.Tensor))
    mean, eps = arguments(operand(scale, aten.rsqrt.default), aten.add.Tensor)
    squares, *over = arguments(mean, aten.mean.dim)
    require(arguments(squares, aten.pow.Tensor_Scalar) == (x, 2), "it is not a mean of squares")
    require(over == [[-1], True] and isinstance(eps, float), "it is not over the last axis")
    if x.target is CONVERT:
        x = as_node(x.args[0])

    offset: Argument = 0.0
    if calls(gain, aten.add.Tensor):
        gain, offset = arguments(gain, aten.add.Tensor)
        require(isinstance(offset, int | float), "its weight is computed in the graph")
    weight = _match_weight(skip_back(gain, CONVERT, *RESHAPES))
    require(same_shape_and_dtype(x, result), "it changes the dtype or the shape")
    weight_shape = value(weight.base).shape
    is_along_last = weight_shape == value(as_node(gain)).shape[-1:] == value(x).shape[-1:]
    require(is_along_last, "its weight is not for the last axis")
    return Norm(x, weight, cast(float, eps), float(cast(float, offset)))


def _match_weight(gain: Argument) -> NormWeight[fx.Node]:
    """A norm's weight: a parameter, or the choice between that and each row's adapter's."""
    weight = NormWeight(as_node(gain))
    if calls(gain, aten.where.self):
        is_replaced, adapter_weight, base_weight = as_node(gain).args
        windows = operand(skip_back(adapter_weight, CONVERT), aten.index.Tensor)
        pool = skip_back(operand(windows, aten.unfold.default), *RESHAPES)
        start = skip_back(operand(is_replaced, aten.ge.Scalar), *RESHAPES)
        has_tile, starts, _ = arguments(start, aten.where.self)
        tile_table = operand(operand(starts, aten.index.Tensor), aten.select.int)
        norm_tiles = operand(has_tile, aten.gt.Scalar)
        overrides = NormOverrides(tile_table, as_node(pool), norm_tiles)
        weight = NormWeight(as_node(base_weight), overrides)
    require(all(map(is_input, weight.to_list())), "its weight is computed in the graph")
    return weight
