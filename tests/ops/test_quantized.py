"""The quantised ops, against float64 products with their weights' values."""

import pytest
import torch

from compiled_lora.ops import packed
from compiled_lora.ops.quantized import (
    dequantized,
    quantize_rows,
    quantized_expert_linear,
    quantized_linear,
    quantized_swiglu,
)
from tests.devices import DEVICES
from tests.ops import isolation
from tests.ops.cases import assert_close
from tests.ops.quantized_cases import (
    KINDS,
    assert_rounded_to_fp8,
    quantized_case,
    quantized_experts_case,
    random_weight,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linears_and_experts(kind, dtype, device):
    kind, options = KINDS[kind], {"dtype": dtype, "device": device}
    if kind.quantizes_inputs and dtype == torch.float32:
        kind = kind._replace(form="widened_fp8")  # inputs are rounded to FP8 only from 16 bits
    case = quantized_case(kind, 5, **options)
    for y, expected in zip(quantized_linear(*case.arguments), case.expected, strict=True):
        assert_close(y, expected)
    experts = quantized_experts_case(kind, 5, **options)
    assert_close(quantized_expert_linear(*experts.arguments), experts.expected)
    weight, values = random_weight(kind, 2, 35, 208, device=device)
    assert_close(dequantized(*packed.PackedArguments.of([weight]), 208, dtype), values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["fp8", "nf4"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_widths_that_are_multiples_of_nothing(kind, tokens, device):
    case = quantized_case(KINDS[kind], tokens, 200, (19, 70), dtype=torch.bfloat16, device=device)
    for y, expected in zip(quantized_linear(*case.arguments), case.expected, strict=True):
        assert_close(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 300])
def test_a_long_sum_of_fp8_products_keeps_float16s_precision(tokens):
    options = {"dtype": torch.float16, "device": "cuda"}
    case = quantized_case(KINDS["fp8"], tokens, 28672, (144, 144), **options)
    for y, expected in zip(quantized_linear(*case.arguments), case.expected, strict=True):
        assert_close(y, expected)
    assert_close(quantized_swiglu(*case.arguments)[0], case.swiglu())
    experts = quantized_experts_case(KINDS["fp8"], tokens, 28672, outputs=(16, 16), **options)
    assert_close(quantized_expert_linear(*experts.arguments), experts.expected)


@pytest.mark.parametrize("device", DEVICES)
def test_swiglu_quantizes_its_own_result(device):
    case = quantized_case(KINDS["fp8"], 7, outputs=(72, 72), dtype=torch.bfloat16, device=device)
    y, *rows = quantized_swiglu(*case.arguments, quantizes=True)
    assert_close(y, case.swiglu())
    assert_rounded_to_fp8(rows, y)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("poison", isolation.POISONS)
def test_each_row_is_quantized_alone(poison, device):
    x = torch.randn(6, 200, dtype=torch.bfloat16, device=device)
    x[0] = 0
    x[1] *= 1e4
    codes, scales = quantize_rows(x)
    assert_rounded_to_fp8((codes, scales), x)
    x[3, 7] = poison
    new_codes, new_scales = quantize_rows(x)
    isolation.assert_only_spoils(
        torch.arange(6, device=device) == 3,
        codes.float() * scales[:, None],
        new_codes.float() * new_scales[:, None],
    )


def test_a_word_holds_codes_a_quarter_of_a_stripe_apart():
    codes = torch.zeros(130, dtype=torch.uint8)
    codes[[1, 33, 65, 97, 129]] = torch.tensor([1, 2, 3, 4, 5], dtype=torch.uint8)
    words = packed.pack_codes(codes)
    assert {int(i): int(words[i]) for i in words.nonzero()} == {1: 0x4321, 33: 5}
    assert packed.unpack_codes(words)[:130].tolist() == codes.tolist()


@pytest.mark.parametrize("kind", ["fp8", "nvfp4", "int4 with zeros"])
def test_fakes_match_the_ops(kind):
    checks = ("test_schema", "test_faketensor")[KINDS[kind].quantizes_inputs :]
    case = quantized_case(KINDS[kind], 5, outputs=(72, 72))
    case.lora.a.nan_to_num_()
    torch.library.opcheck(quantized_linear, case.arguments, test_utils=checks)
    torch.library.opcheck(quantized_swiglu, case.arguments, {"quantizes": True}, test_utils=checks)
    experts = quantized_experts_case(KINDS[kind], 5)
    experts.for_kernels[-1].a.nan_to_num_()
    torch.library.opcheck(quantized_expert_linear, experts.arguments, test_utils=checks)
