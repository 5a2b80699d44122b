"""Traces a function into one graph, running Dynamo only once over each distinct layer.

First the function runs with each layer compiled alone. Dynamo's own guards decide which layers
are alike, so a layer that reads its index or differs in any way is traced anew. Then the function
is traced with a marker in place of each layer, and the layers' graphs are spliced in.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, fx, nn

from . import internals
from .program import TOKEN_COUNT

logger = logging.getLogger(__name__)

TOKENS: Final = 61
"""The example inputs have this many rows, and any size equal to it is traced as dynamic."""


class _Capture(NamedTuple):
    graph: fx.Graph
    inputs: Sequence[Any]


class _LayerCall(NamedTuple):
    capture: _Capture
    arguments: Sequence[Tensor]


class _EntangledError(Exception):
    """The layers do more than map their arguments to one tensor, so they cannot be traced alone."""


def trace(
    function: Callable[..., Tensor],
    inputs: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    layers: Sequence[nn.Module] = (),
) -> fx.Graph:
    """Each placeholder's meta["name"] is TOKEN_COUNT, or a key of `inputs` or of `state`."""
    names = {id(tensor): name for name, tensor in (*state.items(), *inputs.items())}
    _mark_token_sizes(inputs)
    with torch.no_grad(), internals.dynamo_session(_call, _call_layer, variants=len(layers)):
        try:
            calls = _trace_layers(function, inputs, layers) if layers else []
            with _replacing_forward(layers, _marked_forward):
                return _splice(_trace_whole(function, inputs), calls, names)
        except _EntangledError as error:
            logger.info("tracing every layer, since %s", error)
            return _splice(_trace_whole(function, inputs), [], names)


def _call(function: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> Tensor:
    return function(**inputs)


def _call_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _mark_token_sizes(tree: object) -> None:
    for tensor in internals.tensors_in(tree):
        for dim, size in enumerate(tensor.shape):
            if size == TOKENS:
                internals.mark_dynamic(tensor, dim)


def _recording(function: Callable[..., Any], log: list[tuple[_Capture, list[Any]]]) -> Any:
    """Compile `function` so that each call computes nothing, and logs its graph and outputs."""

    def backend(module: fx.GraphModule, _: object) -> Callable[..., list[Any]]:
        results: Any = module.graph.output_node().args[0]
        examples = [node.meta["example_value"] for node in results]
        specs = [([_example_size(n) for n in e.shape], e.dtype, e.device) for e in examples]

        def run(*inputs: Any) -> list[Any]:
            outputs = [torch.zeros(size, dtype=dtype, device=on) for size, dtype, on in specs]
            log.append((_Capture(module.graph, inputs), outputs))
            return outputs

        return run

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _example_size(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _trace_whole(function: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> _Capture:
    log: list[tuple[_Capture, list[Any]]] = []
    _recording(_call, log)(function, inputs)
    return log[0][0]


def _trace_layers(
    function: Callable[..., Tensor], inputs: Mapping[str, Tensor], layers: Sequence[nn.Module]
) -> list[_LayerCall]:
    log: list[tuple[_Capture, list[Any]]] = []
    compiled, calls = _recording(_call_layer, log), []

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        arguments = internals.tensors_in((args, kwargs))
        _mark_token_sizes(arguments)
        result = compiled(layer, args, kwargs)
        capture, outputs = log.pop()
        if len(outputs) != 1 or result is not outputs[0]:
            raise _EntangledError("a layer gives more than one tensor")
        if (result.shape, result.dtype) != (arguments[0].shape, arguments[0].dtype):
            raise _EntangledError("a layer's output is unlike its input")
        calls.append(_LayerCall(capture, arguments))
        return result  # type: ignore[no-any-return]

    with _replacing_forward(layers, forward):
        function(**inputs)
    return calls


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _layer_marker(*arguments: Tensor) -> Tensor:
    return torch.empty_like(arguments[0])


def _marked_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _layer_marker(*internals.tensors_in((args, kwargs)))


@contextlib.contextmanager
def _replacing_forward(layers: Sequence[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    for layer in layers:
        layer.forward = functools.partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _splice(outer: _Capture, calls: Sequence[_LayerCall], names: Mapping[int, str]) -> fx.Graph:
    graph, pending = fx.Graph(), list(calls)
    placeholders: dict[str, fx.Node] = {}

    def named_input(value: object) -> fx.Node:
        name = TOKEN_COUNT if isinstance(value, int) and value == TOKENS else names.get(id(value))
        if name is None:
            raise _EntangledError("a layer reads a tensor that is neither an argument nor a weight")
        if name not in placeholders:
            with graph.inserting_before(None):
                placeholders[name] = graph.placeholder(f"input_{len(placeholders)}")
            placeholders[name].meta["name"] = name
        return placeholders[name]

    def inline(capture: _Capture, arguments: Mapping[int, Any]) -> Any:
        values = iter(capture.inputs)
        copies: dict[fx.Node, Any] = {}
        for node in capture.graph.nodes:
            if node.op == "placeholder":
                value = next(values)
                copies[node] = arguments.get(id(value)) or named_input(value)
            elif node.target is _layer_marker:
                call = pending.pop(0)
                given = zip(call.arguments, node.args, strict=True)
                copies[node] = inline(call.capture, {id(t): copies[n] for t, n in given})
            elif node.op != "output":
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        (result,) = capture.graph.output_node().all_input_nodes
        return copies[result]

    graph.output(inline(outer, {}))
    return graph
