"""Matches patterns by reading a graph backwards from a node.

A pattern that does not hold raises `NoMatchError`, so a matcher reads as a list of what must be so.
"""

from torch import fx
from torch.fx.node import Argument

from .nodes import as_node


class NoMatchError(Exception):
    """A pattern does not hold. The message says why, and becomes the reason of a `Miss`."""


def require(condition: object, otherwise: str) -> None:
    """Give up on the pattern, for the reason `otherwise`, unless the condition holds."""
    if not condition:
        raise NoMatchError(otherwise)


def arguments(node: Argument, target: object) -> tuple[Argument, ...]:
    """The arguments of `node`, which must be a call of `target` without keywords."""
    if not isinstance(node, fx.Node) or node.target != target or node.kwargs:
        found = getattr(node, "target", node)
        raise NoMatchError(f"it has {found} where the pattern has {target}")
    return node.args


def operand(node: Argument, target: object) -> fx.Node:
    """The first of `arguments`, for an op that takes a tensor there."""
    return as_node(arguments(node, target)[0])
