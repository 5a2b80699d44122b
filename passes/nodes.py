"""Typed access to the nodes of an ATen graph, for all the passes."""

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import fx
from torch.fx.node import Argument

if TYPE_CHECKING:
    from torch._subclasses import FakeTensor

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
RESHAPES = (
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,  # noqa: SLF001 (the ATen op's own name)
    aten.unsqueeze.default,
)


def as_node(argument: Argument) -> fx.Node:
    """An argument that its op's schema says is a tensor."""
    return cast(fx.Node, argument)


def as_nodes(argument: Argument) -> list[fx.Node]:
    """An argument that its op's schema says is a list of tensors."""
    return list(cast("list[fx.Node]", argument))


def as_ints(argument: Argument) -> list[int]:
    """An argument that its op's schema says is a list of integers."""
    return list(cast("list[int]", argument))


def calls(node: Argument, *targets: object) -> bool:
    """Whether this is a node, and a call of one of these ops."""
    return isinstance(node, fx.Node) and node.target in targets


def is_input(node: Argument) -> bool:
    """Whether this is one of the graph's inputs, and so exists before any op runs."""
    return isinstance(node, fx.Node) and node.op == "placeholder"


def only_user(node: fx.Node) -> fx.Node | None:
    """The node that reads this one, if exactly one does."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def sole_call(node: fx.Node | None, target: object) -> fx.Node | None:
    """The only reader of `node`, if that is a call of `target` without keywords."""
    user = only_user(node) if node else None
    return user if user and user.target is target and not user.kwargs else None


def skip_forward(node: fx.Node, *targets: object) -> fx.Node:
    """The end of a chain of these ops that starts at `node`, as far as nothing else reads it."""
    while (user := only_user(node)) and user.target in targets:
        node = user
    return node


def skip_back(node: Argument, *targets: object) -> Argument:
    """What lies before any run of these ops that ends at `node`."""
    while calls(node, *targets):
        node = as_node(node).args[0]
    return node


def value(node: fx.Node) -> "FakeTensor":
    """The fake tensor that gives a node's shape, strides and dtype."""
    return cast("FakeTensor", node.meta["val"])


def fresh_value(like: fx.Node, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The fake tensor of an op that allocates its result, to stand in place of this node."""
    with value(like).fake_mode:
        return value(like).new_empty(value(like).shape, dtype=dtype)


def same_shape(a: fx.Node, b: fx.Node) -> bool:
    """Whether two nodes have one shape. Compared as text: == on symbolic sizes adds a guard."""
    return str(value(a).shape) == str(value(b).shape)


def same_shape_and_dtype(a: fx.Node, b: fx.Node) -> bool:
    return same_shape(a, b) and value(a).dtype == value(b).dtype


def erase_unused(node: fx.Node) -> None:
    """Erase a node that nothing reads, and then whatever only it read."""
    is_erased = node._erased  # noqa: SLF001 (fx has no public way to ask)
    if node.op == "call_function" and not node.users and not is_erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            erase_unused(source)


def replace_with_results(
    replaced: Mapping[fx.Node, torch.Tensor],
    target: Callable[..., object],
    arguments: tuple[Argument, ...],
    before: fx.Node,
) -> None:
    """Have one call's results stand for these nodes, which each map to that result's value."""
    graph = before.graph
    with graph.inserting_before(before):
        call = graph.call_function(target, arguments)
        call.meta["val"] = list(replaced.values())
        for index, node in enumerate(replaced):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta["val"] = replaced[node]
            node.replace_all_uses_with(result)
    for node in replaced:
        erase_unused(node)
