"""Splits a graph at attention. No name or index of a layer enters a piece, so layers share them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .internals import Symbols
from .program import ATTENTION, Call


class Piece(NamedTuple):
    module: fx.GraphModule
    inputs: Sequence[Any]
    """Fake tensors and symbolic sizes, like `outputs`."""
    outputs: Sequence[Any]


def _is_attention(node: fx.Node) -> bool:
    return node.target is torch.ops.compiled_lora.paged_attention.default


def _name(node: fx.Node) -> str:
    name: str = node.meta.get("name", f"%{node.name}")
    return name


def split(
    graph: fx.Graph, examples: Mapping[str, Any], symbols: Symbols, prefix: str
) -> tuple[list[Call], dict[str, Piece]]:
    """The calls that compute the graph, and its distinct pieces. `examples` fakes its inputs."""
    values = dict(examples)
    calls: list[Call] = []
    names: dict[str, str] = {}
    pieces: dict[str, Piece] = {}
    body = (node for node in graph.nodes if node.op not in ("placeholder", "output"))
    for is_attention, nodes in itertools.groupby(body, _is_attention):
        if is_attention:
            calls += map(_attention_call, nodes)
            continue
        part, inputs, outputs = _extract(list(nodes))
        fakes = [values[_name(node)] for node in inputs]
        key = part.python_code("self").src + repr([_signature(fake) for fake in fakes])
        if key not in names:
            names[key] = f"{prefix}{len(names)}"
            pieces[names[key]] = _infer_shapes(part, fakes, symbols)
        results = [_name(node) for node in outputs]
        values.update(zip(results, pieces[names[key]].outputs, strict=True))
        calls.append(Call(names[key], [_name(node) for node in inputs], results))
    return _with_last_uses(calls), pieces


def _attention_call(node: fx.Node) -> Call:
    arguments: Any = fx.map_arg(node.args, _name)
    return Call(ATTENTION, list(arguments), ())


def _extract(nodes: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """Copy nodes into a graph whose names depend on nothing but their order."""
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


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.shape, value.stride()
    return value


def _infer_shapes(graph: fx.Graph, fakes: Sequence[Any], symbols: Symbols) -> Piece:
    module = fx.GraphModule(torch.nn.Module(), graph)
    # Separate fakes, since Inductor would take two uses of one fake for the same tensor.
    inputs = [symbols.like(fake) if isinstance(fake, Tensor) else fake for fake in fakes]
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with symbols.propagating(), torch.no_grad():
        outputs = interpreter.run(*inputs)
    for node, value in interpreter.env.items():
        node.meta["example_value"] = value
    return Piece(module, inputs, outputs)


def _with_last_uses(calls: Sequence[Call]) -> list[Call]:
    produced = {name for call in calls for name in call.results}
    last = {name: index for index, call in enumerate(calls) for name in call.arguments}
    return [
        call._replace(last_uses=sorted(n for n in produced & {*call.arguments} if last[n] == index))
        for index, call in enumerate(calls)
    ]
