"""The quantised kernels in Triton's interpreter, which `test_kernels` runs as it does the rest."""

import dataclasses

import pytest
import torch

from compiled_lora.ops.kernels import lora, norm, quantize, quantized, tuning, widen
from compiled_lora.ops.kernels.tuning import LinearConfig, ShrinkConfig, Tuning
from compiled_lora.ops.layout import NormWeight
from tests.ops import isolation
from tests.ops.cases import MANY_TILES, assert_close
from tests.ops.interpreted import pretend_gpu  # noqa: F401 (a fixture)
from tests.ops.quantized_cases import (
    KINDS,
    assert_rounded_to_fp8,
    quantized_case,
    quantized_experts_case,
    random_weight,
)

POINTERS = LinearConfig(True, 16, 64, 128, transposed=True)
DESCRIPTORS = LinearConfig(True, 32, 64, 128, descriptors=True)
SPLIT = dataclasses.replace(DESCRIPTORS, transposed=True, parts=3, block_r=16)
BY_WARPS = LinearConfig(True, 16, 32, 256, warps=2, transposed=True, by_warps=True)


@pytest.fixture
def use(monkeypatch):
    def use(config):
        row = Tuning(1, 1, config, config, ShrinkConfig(16, 128, lanes=2))
        monkeypatch.setattr(lora, "tuned_rows", lambda *_: [row])
        monkeypatch.setattr(tuning, "table", lambda *_: [row])

    return use


def check_linear(case):
    for y, expected in zip(quantized.linear(*case.for_kernels()), case.expected, strict=True):
        assert_close(y, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(use, kind):
    kind = KINDS[kind]
    case = quantized_case(kind, 9, outputs=(72, 72), dtype=torch.float16)
    for config in (POINTERS, DESCRIPTORS) if kind.quantizes_inputs else (DESCRIPTORS, BY_WARPS):
        use(config)
        check_linear(case)
    use(POINTERS if kind.has_row_scales else DESCRIPTORS)
    experts = quantized_experts_case(kind, 4, experts=3, dtype=torch.float16)
    assert_close(quantized.expert_linear(*experts.for_kernels), experts.expected)
    weight, values = random_weight(kind, 2, 35, 208)
    assert_close(widen.dequantize(weight, 208, torch.float32), values)


@pytest.mark.parametrize("kind", ["fp8", "int4 with zeros"])
def test_programs_that_split_k_apply_biases_and_gains_once(use, kind):
    use(SPLIT)
    case = quantized_case(KINDS[kind], 9, 272, (72, 24), MANY_TILES, dtype=torch.float16)
    check_linear(case)
    check_linear(case)  # which finds the counts of arrivals back at zero


@pytest.mark.parametrize("inputs", [24, 200])
def test_shapes_that_no_table_covers(inputs):
    check_linear(quantized_case(KINDS["nf4"], 3, inputs, (19, 70)))


def test_many_rows_widen_the_weight_first(use, monkeypatch):
    monkeypatch.setattr(lora, "linear", lambda x, weights, *_: weights)
    use(LinearConfig())
    case = quantized_case(KINDS["int4"], 2)
    weights = quantized.linear(*case.for_kernels())
    for weight, bias, expected in zip(weights, case.biases, case.plain, strict=True):
        assert_close(case.x @ weight.T + bias, expected)


@pytest.mark.parametrize("kind", ["fp8", "nf4"])
def test_swiglu(use, kind):
    use(DESCRIPTORS)
    case = quantized_case(KINDS[kind], 9, dtype=torch.float16)
    y, *rows = quantized.swiglu(*case.for_kernels(2), quantizes=True)
    assert_close(y, case.swiglu())
    assert_rounded_to_fp8(rows, y)


def test_quantizing_in_the_activation_and_the_norm():
    gate, up = torch.randn(2, 5, 72, dtype=torch.float16)
    gate[2] = 0
    expected = torch.nn.functional.silu(gate.float()) * up
    assert_rounded_to_fp8(quantize.quantize_rows(gate, up), gate)
    torch.testing.assert_close(gate, expected.half())
    y, _, *rows = norm.add_rms_norm([gate, up], NormWeight(up[0]), 1e-6, 0.0, quantizes=True)
    assert_rounded_to_fp8(rows, y)


@pytest.mark.parametrize(("kind", "config"), [("int4", BY_WARPS), ("nf4", SPLIT)])
def test_nan_stays_in_its_rows(use, kind, config):
    use(config)
    case = quantized_case(KINDS[kind], 6, 144, (16,), ordered=False, dtype=torch.float16)
    isolation.check_linear(lambda c: quantized.linear(*c.for_kernels()), case, "row", torch.nan)
