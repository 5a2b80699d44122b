"""The passes over quantised linears: what each rewrites, and the near misses it leaves."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from compiled_lora.ops.experts import expert_routes
from compiled_lora.ops.lora import lora_expand, lora_shrink
from compiled_lora.ops.packed import PackedArguments
from compiled_lora.ops.quantized import quantize_rows, quantized_linear
from compiled_lora.passes import Pipeline
from tests.ops.cases import linear_case
from tests.ops.quantized_cases import KINDS, random_weight

WIDTH = 48


def ops_after_passes(kinds, function, is_normalized=False):
    """How often each of our ops is left in `function(x, linears)`, whose numbers must hold."""
    case = linear_case(9, WIDTH, [WIDTH] * len(kinds))
    case.pool.nan_to_num_()
    weights = [random_weight(KINDS[kind], WIDTH, WIDTH)[0] for kind in kinds]
    tensors = [{k: v for k, v in w._asdict().items() if torch.is_tensor(v)} for w in weights]

    def traced(x, gain, tensors, tile_tables, pool, *routing):
        def linear(index):
            def apply(x):
                x = x.reshape(-1, WIDTH)
                quantized_x = quantize_rows(x) if KINDS[kinds[index]].quantizes_inputs else []
                weight = PackedArguments.of([weights[index]._replace(**tensors[index])])
                (y,) = quantized_linear(x, quantized_x, *weight, [], [])
                lora = (pool, tile_tables[index], *routing)
                return lora_expand(y, lora_shrink(x, *lora), *lora)[None]

            return apply

        if is_normalized:
            x = x + x.flip(0)
            x = gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3))
        return function(x[None], *map(linear, range(len(kinds))))

    lora = (case.tile_tables, case.pool, case.spans, case.scales)
    inputs = (case.x, torch.randn(WIDTH), tensors, *lora)
    module = make_fx(traced, select_decomp_table(), tracing_mode="fake")(*inputs)
    Pipeline()(module.graph)
    module.recompile()
    torch.testing.assert_close(module(*inputs), traced(*inputs), atol=1e-4, rtol=1e-4)
    targets = (str(node.target).split(".") for node in module.graph.nodes)
    return Counter(target[1] for target in targets if target[0] == "compiled_lora")


def siblings(x, *linears):
    return [linear(x) for linear in linears]


def mlp(x, gate, up, down):
    return down(F.silu(gate(x)) * up(x))


@pytest.mark.parametrize("kind", KINDS)
def test_siblings_become_one_op_with_their_adapters(kind):
    expected = Counter(quantized_linear=1, quantize_rows=KINDS[kind].quantizes_inputs)
    assert ops_after_passes([kind] * 3, siblings) == expected


@pytest.mark.parametrize(
    "kinds",
    [("int4", "int4 with zeros"), ("nf4", "nvfp4"), ("fp8", "fp8 weights"), ("fp8", "fp8 blocks")],
)
def test_siblings_of_different_forms_stay_apart(kinds):
    assert ops_after_passes(kinds, siblings)["quantized_linear"] == 2


@pytest.mark.parametrize(("kind", "quantizations"), [("nf4", 0), ("fp8", 1)])
def test_the_activation_quantizes_for_the_linear_after_it(kind, quantizations):
    expected = Counter(quantized_swiglu=1, quantized_linear=1, quantize_rows=quantizations)
    assert ops_after_passes([kind] * 3, mlp) == expected


def test_the_norm_quantizes_once_for_all_that_read_it():
    ops = ops_after_passes(["fp8", "fp8 blocks"], siblings, is_normalized=True)
    assert ops == Counter(add_rms_norm=1, quantized_linear=2)


def test_an_input_that_changes_after_the_activation_is_quantized_on_its_own():
    def function(x, gate, up, down):
        return mlp(x, gate, up, lambda inner: down(inner + 1))

    assert ops_after_passes(["fp8"] * 3, function)["quantize_rows"] == 2


def test_a_quantized_router_keeps_its_op():
    def function(x, router):
        weights, choices = router(x)[0].topk(2)
        return weights, expert_routes(choices, WIDTH)

    assert ops_after_passes(["int4"], function) == Counter(quantized_linear=1, route_top_k=1)
