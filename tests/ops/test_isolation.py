"""NaN and infinity stay in their own request, in every op."""

import pytest

from compiled_lora.ops.experts import expert_linear, top_k
from compiled_lora.ops.gate import gate_gemm
from compiled_lora.ops.gemm import isolated_linear
from compiled_lora.ops.lora import fused_linear, fused_swiglu, lora_expand, lora_shrink
from compiled_lora.ops.norm import add_rms_norm
from compiled_lora.ops.rotary import rotate_and_cache
from tests.devices import DEVICES
from tests.ops import isolation
from tests.ops.cases import TOLERANCE, experts_case, linear_case

pytestmark = pytest.mark.parametrize("poison", isolation.POISONS)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=TOLERANCE, ids=str)
def options(request, device):
    return {"dtype": request.param, "device": device}


def every_linear(case):
    x, weights, biases, tables, *shared = case.arguments
    lora = (case.pool, tables[0], case.spans, case.scales)
    return [
        *fused_linear(*case.arguments),
        lora_expand(isolated_linear(x, weights[0]), lora_shrink(x, *lora), *lora),
        gate_gemm(x, weights[0], biases[0], x.dtype, tables[:1], *shared),
    ]


@pytest.mark.parametrize("place", isolation.PLACES)
@pytest.mark.parametrize(("tokens", "inputs"), [(6, 80), (37, 37), (300, 80)])
def test_linears(options, tokens, inputs, place, poison):
    case = linear_case(tokens, inputs, (72, 72), ordered=tokens > 37, **options)
    isolation.check_linear(every_linear, case, place, poison)


@pytest.mark.parametrize("place", ["row", "scale", "A", "GAIN", "BIAS"])
@pytest.mark.parametrize("tokens", [6, 300])
def test_swiglu(options, tokens, place, poison):
    case = linear_case(tokens, outputs=(72, 72), **options)
    isolation.check_linear(lambda case: [fused_swiglu(*case.arguments)], case, place, poison)


@pytest.mark.parametrize("place", ["row", "scale", "A", "B", "BIAS"])
def test_experts(options, place, poison):
    case = experts_case(45, **options)
    isolation.check_experts(lambda case: expert_linear(*case.arguments), case, place, poison)


def test_top_k(options, poison):
    isolation.check_top_k(top_k, poison, **options)


def test_norm(options, poison):
    def run(terms, weight, *rest):
        return add_rms_norm(terms, weight.to_list(), *rest)

    isolation.check_norm(run, poison, **options)


def test_rotary(options, poison):
    def run(*arguments):
        *tensors, q_weight, k_weight, eps, offset = arguments
        return rotate_and_cache(*tensors, q_weight.to_list(), k_weight.to_list(), eps, offset)

    isolation.check_rotary(run, poison, **options)


@pytest.mark.parametrize("place", ["query", "key", "value"])
@pytest.mark.parametrize("features", [{}, {"window": 20, "softcap": 1.5, "sinks": True}], ids=len)
def test_attention(options, features, place, poison):
    isolation.check_attention(None, place, poison, **features, **options)
