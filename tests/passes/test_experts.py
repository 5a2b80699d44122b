"""The passes over a mixture of experts: what each fuses, and the near misses it leaves."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from compiled_lora.ops.experts import expert_linear, expert_routes
from compiled_lora.passes import Pipeline

TOKENS, WIDTH, EXPERTS, TOP_K = 5, 16, 6, 2
FUSED = {
    "route_top_k": "route_top_k",
    "normalizes": ", 2, True, True",
    "swiglu": "expert_swiglu",
    "reads_ahead": "expert_linear.default.*reads_ahead",
    "mixture": "0.001, 0.0, ",
}
"""What each fusion leaves in the graph's code."""


def mixture(
    normalize=lambda weights: weights / weights.sum(-1, keepdim=True),
    choose=lambda choices: choices,
    activate=lambda gate, up: F.silu(gate) * up,
    combine=lambda pairs, weights: (pairs * weights[..., None]).sum(1),
):
    def layer(x, router, gate_up, down, gain):
        weights, choices = F.linear(x, router).softmax(-1).topk(TOP_K)
        routes = expert_routes(choose(choices), EXPERTS)
        inner = activate(*expert_linear(x, gate_up, None, *routes, []).chunk(2, dim=-1))
        pairs = expert_linear(inner, down, None, *routes, []).view(TOKENS, TOP_K, WIDTH)
        x = x + combine(pairs, normalize(weights))
        return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3))

    return layer


@pytest.mark.parametrize(
    ("change", "left_alone"),
    [
        ({}, set()),
        ({"normalize": lambda w: w}, {"normalizes"}),
        ({"normalize": lambda w: w / w.sum(0, keepdim=True)}, {"normalizes"}),
        ({"normalize": lambda w: w / w.sum(-1, keepdim=True) + w}, {"normalizes"}),
        ({"normalize": lambda w: w / (s := w.sum(-1, keepdim=True)) * s}, {"normalizes"}),
        ({"choose": lambda choices: EXPERTS - 1 - choices}, {"route_top_k"}),
        ({"activate": lambda gate, up: F.silu(up) * gate}, {"swiglu", "reads_ahead"}),
        ({"activate": lambda gate, up: F.gelu(gate) * up}, {"swiglu", "reads_ahead"}),
        ({"combine": lambda pairs, w: (pairs * w[..., None]).amax(1)}, {"mixture"}),
        ({"combine": lambda pairs, w: (pairs * w[:, :1, None]).sum(1)}, {"mixture"}),
    ],
)
def test_what_is_fused(change, left_alone):
    shapes = [(TOKENS, WIDTH), (EXPERTS, WIDTH), (EXPERTS, 24, WIDTH), (EXPERTS, WIDTH, 12), WIDTH]
    inputs = list(map(torch.randn, shapes))
    layer = mixture(**change)
    module = make_fx(layer, select_decomp_table(), "fake")(*inputs)
    Pipeline()(module.graph)
    module.recompile()
    torch.testing.assert_close(module(*inputs), layer(*inputs))
    assert {name for name, sign in FUSED.items() if not re.search(sign, module.code)} == left_alone
