import pytest
import torch
from torch import fx, nn
from torch._dynamo.utils import counters as dynamo_counters

from compiled_lora import UnsupportedModelError
from compiled_lora.compiler.program import TOKEN_COUNT
from compiled_lora.compiler.trace import example_token_count, trace

TOKENS = 61


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.linear = index, nn.Linear(4, 4)

    def forward(self, x, extras):
        return self.linear(x).view(x.shape[0], 4) + extras["shift"]


class IndexedLayer(Layer):
    def forward(self, x, extras):
        return super().forward(x, extras) * (self.index + 1)


class PairLayer(Layer):
    def forward(self, x, extras):
        return super().forward(x, extras), x.sin()


@pytest.mark.parametrize(
    ("kind", "dynamo_runs"), [(Layer, 1 + 1), (IndexedLayer, 12 + 1), (PairLayer, 1 + 1)]
)
def test_alike_layers_are_traced_once_and_the_graph_is_exact(kind, dynamo_runs):
    layers = nn.ModuleList(kind(index) for index in range(12)).requires_grad_(False)

    def function(x):
        extras = {"shift": x.cos()}
        for layer in layers:
            x = layer(x, extras=extras)
            x = x[0] * x[1] if isinstance(x, tuple) else x
        return x.tanh()

    state, counters = dict(layers.named_parameters()), dynamo_counters["stats"]
    before = counters["unique_graphs"]
    graph = trace(function, {"x": torch.randn(TOKENS, 4)}, state, TOKENS, list(layers))
    assert counters["unique_graphs"] - before == dynamo_runs
    for tokens in (1, 5):
        values = {**state, "x": torch.randn(tokens, 4), TOKEN_COUNT: tokens}
        inputs = [values[node.meta["name"]] for node in graph.nodes if node.op == "placeholder"]
        assert torch.equal(fx.GraphModule(nn.Module(), graph)(*inputs), function(values["x"]))


def test_code_that_cannot_be_traced_is_refused_with_a_way_out():
    with pytest.raises(UnsupportedModelError, match=r"cannot be traced .*use compile=False"):
        trace(lambda x: x if x.sum() > 0 else -x, {"x": torch.randn(TOKENS, 4)}, {}, TOKENS)


def test_the_example_has_a_number_of_rows_that_no_weight_has():
    assert example_token_count([torch.empty(64, 16)]) == 61
    assert example_token_count([torch.empty(61, 59)]) == 57
