"""Traces a function into one graph, running Dynamo only once over each distinct layer.

First the function runs with each layer compiled alone. Dynamo's own guards decide which layers
are alike, so a layer that reads its index or differs in any way is traced anew. Then the function
is traced with a marker in place of each layer, and the layers' graphs are spliced in.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import SymInt, Tensor, fx, nn

from . import internals
from .program import TOKEN_COUNT

logger = logging.getLogger(__name__)


class _Trace(NamedTuple):
    """One call of a traced function."""

    graph: fx.Graph
    inputs: Sequence[object]
    """The real values of the graph's placeholders."""
    outputs: Sequence[Tensor]


class _LayerCall(NamedTuple):
    """One call of a layer, with the tensors among its arguments."""

    trace: _Trace
    arguments: Sequence[Tensor]


class _EntangledError(Exception):
    """The layers do more than map their arguments to one tensor, so they cannot be traced alone."""


def example_token_count(weights: Iterable[Tensor]) -> int:
    """A number of rows for example inputs, which `trace` cannot take for any other size.

    `model.inputs` says which of a step's inputs have a row for each token, but the model's own code
    makes a layer's arguments, and their sizes can only be told by their values. So the number is
    odd, where nearly every size in a model is even, and is no size of any weight.
    """
    taken = {size for weight in weights for size in weight.shape}
    return next(count for count in itertools.count(61, -2) if count not in taken)


def trace(
    function: Callable[..., Tensor],
    inputs: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    num_tokens: int,
    layers: Sequence[nn.Module] = (),
) -> fx.Graph:
    """Trace `function(**inputs)`, with every size that equals `num_tokens` as dynamic.

    Each placeholder's meta["name"] is TOKEN_COUNT, or a key of `inputs` or of `state`.
    """
    names = {id(tensor): name for name, tensor in (*state.items(), *inputs.items())}
    _mark_dynamic(inputs.values(), num_tokens)
    with torch.no_grad(), internals.dynamo_session(_call, _call_layer, variants=len(layers)):
        try:
            calls = _trace_layers(function, inputs, layers, num_tokens) if layers else []
            with _replacing_forward(layers, _marked_forward):
                return _splice(_trace_whole(function, inputs), calls, names, num_tokens)
        except _EntangledError as error:
            logger.info("tracing every layer, since %s", error)
            return _splice(_trace_whole(function, inputs), [], names, num_tokens)


def _call(function: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> Tensor:
    return function(**inputs)


def _call_layer(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return type(layer).forward(layer, *args, **kwargs)


def _tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Those in nested containers too. Dynamo traces this for each layer, and a pytree is slow."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += _tensors_in(value)
        elif isinstance(value, dict):
            tensors += _tensors_in(value.values())
    return tensors


def _mark_dynamic(tensors: Iterable[Tensor], num_tokens: int) -> None:
    for tensor in tensors:
        for dim, size in enumerate(tensor.shape):
            if size == num_tokens:
                internals.mark_dynamic(tensor, dim)


def _recording(function: Callable[..., object], log: list[_Trace]) -> Callable[..., object]:
    """Compile `function` so that each call computes nothing, and is logged with its graph."""

    def backend(module: fx.GraphModule, _: object) -> Callable[..., Sequence[Tensor]]:
        results = cast(Sequence[fx.Node], module.graph.output_node().args[0])
        fakes: list[Tensor] = [node.meta["example_value"] for node in results]
        makers = [
            functools.partial(torch.zeros, _example_shape(f.shape), dtype=f.dtype, device=f.device)
            for f in fakes
        ]

        def run(*inputs: object) -> Sequence[Tensor]:
            log.append(_Trace(module.graph, inputs, [make() for make in makers]))
            return log[-1].outputs

        return run

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _example_shape(shape: Iterable[int | SymInt]) -> list[int]:
    return [internals.example_size(size) for size in shape]


def _trace_whole(function: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> _Trace:
    log: list[_Trace] = []
    _recording(_call, log)(function, inputs)
    return log[0]


def _trace_layers(
    function: Callable[..., Tensor],
    inputs: Mapping[str, Tensor],
    layers: Sequence[nn.Module],
    num_tokens: int,
) -> list[_LayerCall]:
    log: list[_Trace] = []
    compiled = _recording(_call_layer, log)
    calls: list[_LayerCall] = []

    def forward(layer: nn.Module, *args: object, **kwargs: object) -> Tensor:
        arguments = _tensors_in((args, kwargs))
        _mark_dynamic(arguments, num_tokens)
        result = compiled(layer, args, kwargs)
        traced = log.pop()
        if len(traced.outputs) != 1 or result is not traced.outputs[0]:
            raise _EntangledError("a layer gives more than one tensor")
        (output,) = traced.outputs
        if (output.shape, output.dtype) != (arguments[0].shape, arguments[0].dtype):
            raise _EntangledError("a layer's output is unlike its input")
        calls.append(_LayerCall(traced, arguments))
        return output

    with _replacing_forward(layers, forward):
        function(**inputs)
    return calls


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _layer_marker(*arguments: Tensor) -> Tensor:
    return torch.empty_like(arguments[0])


def _marked_forward(layer: nn.Module, *args: object, **kwargs: object) -> object:
    return _layer_marker(*_tensors_in((args, kwargs)))


@contextlib.contextmanager
def _replacing_forward(
    layers: Sequence[nn.Module], forward: Callable[..., object]
) -> Iterator[None]:
    for layer in layers:
        layer.forward = functools.partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _splice(
    outer: _Trace, calls: Sequence[_LayerCall], names: Mapping[int, str], num_tokens: int
) -> fx.Graph:
    """Copy the outer graph, with the next layer's graph in place of each marker."""
    graph = fx.Graph()
    remaining = iter(calls)
    placeholders: dict[str, fx.Node] = {}

    def named_input(value: object) -> fx.Node:
        is_token_count = isinstance(value, int) and value == num_tokens
        name = TOKEN_COUNT if is_token_count else names.get(id(value))
        if name is None:
            raise _EntangledError("a layer reads a tensor that is neither an argument nor a weight")
        if name not in placeholders:
            with graph.inserting_before(None):
                placeholders[name] = graph.placeholder(f"input_{len(placeholders)}")
            placeholders[name].meta["name"] = name
        return placeholders[name]

    def inline(traced: _Trace, arguments: Mapping[int, fx.Node]) -> fx.Node:
        values = iter(traced.inputs)
        copies: dict[fx.Node, fx.Node] = {}
        for node in traced.graph.nodes:
            if node.op == "placeholder":
                value = next(values)
                copies[node] = arguments.get(id(value)) or named_input(value)
            elif node.target is _layer_marker:
                call = next(remaining)
                given = zip(call.arguments, node.args, strict=True)
                copies[node] = inline(call.trace, {id(t): copies[n] for t, n in given})
            elif node.op != "output":
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        (result,) = traced.graph.output_node().all_input_nodes
        return copies[result]

    graph.output(inline(outer, {}))
    return graph
