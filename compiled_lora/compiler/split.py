"""Splits a graph at its boundary ops. No layer's name enters a piece, so layers share them."""

import itertools
import math
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import SymInt, Tensor, fx

from .internals import Symbols
from .program import TOKEN_COUNT, BoundaryOp, Call

FakeValue: TypeAlias = Tensor | SymInt
"""A tensor without values, or a size that is not known."""


class Piece(NamedTuple):
    """The part of a graph between two boundary ops."""

    module: fx.GraphModule
    inputs: Sequence[FakeValue]
    outputs: Sequence[FakeValue]


def split(
    graph: fx.Graph,
    fake_inputs: Mapping[str, FakeValue],
    symbols: Symbols,
    boundary_ops: Mapping[str, BoundaryOp],
    prefix: str,
) -> tuple[list[Call], dict[str, Piece]]:
    """The calls that compute the graph, and its distinct pieces, named after `prefix`."""
    boundary_names: dict[object, str] = {op: name for name, op in boundary_ops.items()}
    values = dict(fake_inputs)
    calls: list[Call] = []
    names_by_code: dict[str, str] = {}
    pieces: dict[str, Piece] = {}
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    body = _with_early_slices(body, boundary_names.keys())
    for is_boundary, nodes in itertools.groupby(body, lambda node: node.target in boundary_names):
        if is_boundary:
            calls += (_boundary_call(boundary_names[node.target], node) for node in nodes)
            continue
        part, inputs, outputs = _extract(list(nodes))
        fakes = [values[_name(node)] for node in inputs]
        code = part.python_code("self").src + repr([_signature(fake) for fake in fakes])
        name = names_by_code.setdefault(code, f"{prefix}{len(pieces)}")
        if name not in pieces:
            pieces[name] = infer_shapes(part, fakes, symbols)
        results = [_name(node) for node in outputs]
        values.update(zip(results, pieces[name].outputs, strict=True))
        calls.append(Call(name, [_name(node) for node in inputs], results))
    calls[-1] = calls[-1]._replace(token_axes=_token_axes(calls[-1], values))
    return _with_last_uses(calls), pieces


def _with_early_slices(nodes: Sequence[fx.Node], boundaries: Collection[object]) -> list[fx.Node]:
    """The nodes, with each slice of a value of the first piece moved into that piece.

    Some models give every layer its own slice of one tensor, whose index would part their pieces.
    """
    first = list(itertools.takewhile(lambda node: node.target not in boundaries, nodes))
    early = set(first)
    rest = []
    for node in nodes[len(early) :]:
        if _selects_by_number(node) and early.issuperset(node.all_input_nodes):
            early.add(node)
            first.append(node)
        else:
            rest.append(node)
    return first + rest


def _selects_by_number(node: fx.Node) -> bool:
    """Whether the node is such as `x[:, :, 3]`."""
    index = node.args[1] if node.target is operator.getitem else None
    return isinstance(index, tuple) and any(isinstance(item, int) for item in index)


def _name(node: fx.Node) -> str:
    name: str = node.meta.get("name", f"%{node.name}")
    return name


def _boundary_call(name: str, node: fx.Node) -> Call:
    arguments = [_name(a) if isinstance(a, fx.Node) else cast(float | None, a) for a in node.args]
    return Call(name, arguments, results=())


def _extract(nodes: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """These nodes as a graph named by nothing but their order, with its inputs and outputs."""
    inside = set(nodes)
    used = (source for node in nodes for source in node.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in used if source not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(tuple(copies[node] for node in outputs))
    return graph, inputs, outputs


def _signature(value: FakeValue) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.shape, value.stride()
    return value


def infer_shapes(graph: fx.Graph, fakes: Sequence[FakeValue], symbols: Symbols) -> Piece:
    """Make a piece of a graph, by running it on fakes of its inputs."""
    module = fx.GraphModule(torch.nn.Module(), graph)
    # Separate fakes, since Inductor would take two uses of one fake for the same tensor.
    inputs = [symbols.like(fake) if isinstance(fake, Tensor) else fake for fake in fakes]
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with symbols.propagating(), torch.no_grad():
        outputs = interpreter.run(*inputs)
    for node, value in interpreter.env.items():
        node.meta["example_value"] = value
    return Piece(module, inputs, outputs)


def _token_axes(call: Call, values: Mapping[str, FakeValue]) -> dict[str, int]:
    """Which axis of each argument has a row for each token. Empty unless rows can be picked by it.

    Sizes are compared as text, since == would add a guard.
    """
    tokens = str(values[TOKEN_COUNT])
    axes = {}
    for name in call.arguments:
        if not isinstance(name, str) or name == TOKEN_COUNT:
            continue
        value = values[name]
        sizes = list(map(str, value.shape if isinstance(value, Tensor) else [value]))
        varying = [size for size in sizes if re.search(rf"\b{tokens}\b", size)]
        if varying == [tokens] and isinstance(value, Tensor) and _is_row_major(value):
            axes[name] = sizes.index(tokens)
        elif varying:
            return {}
    return axes


def _is_row_major(value: Tensor) -> bool:
    strides = [math.prod(value.shape[axis + 1 :]) for axis in range(value.dim())]
    layouts = zip(value.shape, value.stride(), strides, strict=True)
    return all(str(size) == "1" or str(own) == str(dense) for size, own, dense in layouts)


def _with_last_uses(calls: Sequence[Call]) -> list[Call]:
    produced = {name for call in calls for name in call.results}
    last = {name: index for index, call in enumerate(calls) for name in call.arguments}
    return [
        call._replace(last_uses=sorted(n for n in produced & {*call.arguments} if last[n] == index))
        for index, call in enumerate(calls)
    ]
