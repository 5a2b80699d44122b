"""Under `batch_invariant`, each op gives a row the same bits in a step of any size."""

import itertools
from typing import get_args

import pytest
import torch

from compiled_lora.ops.invariance import batch_invariant
from tests.ops.cases import assert_close, attention_case, experts_case, linear_case
from tests.ops.quantized_cases import KINDS, quantized_case, quantized_experts_case

gpu = pytest.importorskip("compiled_lora.ops.kernels.gpu")
from compiled_lora.ops.kernels import in_order, tuning  # noqa: E402
from tests.ops import invariance_cases as cases  # noqa: E402

TOKENS = cases.TOKEN_COUNTS[0]
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}
FP16 = {"dtype": torch.float16, "device": "cuda"}
FP32 = {"dtype": torch.float32, "device": "cuda"}
NO_BIAS = {"bias": False}


def check(expected, results_of, *arguments, dtype=None):
    with batch_invariant():
        with gpu.building():
            results_of(*arguments)
        results = results_of(*arguments)
    assert cases.differences(results) == {}
    whole, _ = next(iter(results.values()))
    assert_close(whole, expected, dtype)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_tier_of_a_linear_has_one_order(architecture, has_bias):
    card = gpu.Gpu(0, architecture, 132, 200_000, False)
    kinds = itertools.product(get_args(tuning.Op), get_args(tuning.Form), (32, 256, 4096, 30_000))
    for op, form, outputs in kinds:
        table = tuple(tuning.for_width(tuning.table(card, torch.bfloat16, op, form), outputs))
        rows = in_order.settings(table, op, form, has_bias)
        configs = [config for row in rows for config in (row.plain, row.adapted)]
        assert len({config.fused for config in configs}) == 1
        if has_bias or op == "experts":
            assert len({config.hopper for config in configs}) == 1
        if configs[0].fused:
            assert not any(c.gemv or c.by_warps or c.parts > 1 for c in configs)
            assert all(c.block_n >= 64 for c in configs if c.hopper)
            assert len({(r.shrink.splits_k, r.shrink.block_k, r.shrink.parts) for r in rows}) == 1
        else:
            assert op == "swiglu"


@pytest.mark.gpu
def test_without_it_the_bits_do_change():
    case = linear_case(TOKENS, 4096, (128,), ordered=False, **BF16)
    with gpu.building():
        cases.linear_results(case, "gate")
    assert cases.differences(cases.linear_results(case, "gate"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "options"),
    [
        ("linear", 4096, (4096, 1024, 1024), BF16),
        ("linear", 4096, (4096, 1024, 1024), BF16 | NO_BIAS),
        ("linear", 14336, (4096,), BF16 | NO_BIAS),
        ("linear", 2048, (2048,), FP16),
        ("linear", 1024, (40_000,), BF16),
        ("linear", 1000, (1001,), BF16),
        ("linear", 512, (256,), FP32),
        ("swiglu", 4096, (14336, 14336), BF16),
        ("swiglu", 4096, (14336, 14336), BF16 | NO_BIAS),
        ("swiglu", 2048, (6144, 6144), FP16 | NO_BIAS),
        ("swiglu", 1000, (1001, 1001), BF16),
        ("gate", 2880, (32,), BF16),
        ("gate", 2048, (128,), BF16 | NO_BIAS),
        ("gate", 7168, (256,), FP16),
    ],
)
def test_dense_linears(op, inputs, outputs, options):
    case = linear_case(TOKENS, inputs, outputs, ordered=False, **options)
    expected = case.swiglu if op == "swiglu" else torch.cat(case.expected, 1)
    check(expected, cases.linear_results, case, op, dtype=options["dtype"])


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [6, 256])
def test_a_shrink_and_an_expand_that_no_pass_has_fused(outputs):
    case = linear_case(TOKENS, 512, (outputs,), ordered=False, **FP32)
    check(case.expected[0], cases.unfused_results, case)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["linear", "swiglu"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, BF16) for kind in ("fp8", "fp8 blocks", "fp8 weights", "int4", "nf4")),
        ("fp8", FP16),
    ],
)
def test_quantized_linears(op, kind, options):
    case = quantized_case(KINDS[kind], TOKENS, 1024, (1024, 1024), ordered=False, **options)
    expected = case.swiglu() if op == "swiglu" else torch.cat(case.expected, 1)
    check(expected, cases.quantized_results, case, op)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "gated", "fp8", "fp8 blocks", "int4"])
def test_experts(kind):
    options = {"experts": 16, "k": 4, "inputs": 1024, "outputs": (384, 384)} | BF16
    if kind in KINDS:
        case = quantized_experts_case(KINDS[kind], TOKENS, **options)
        check(case.expected, cases.experts_results, case.for_kernels)
    else:
        case = experts_case(TOKENS, **options)
        expected = case.swiglu if kind == "gated" else case.expected
        check(expected, cases.experts_results, case.for_kernels(), kind == "gated")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "options"),
    [
        (128, BF16),
        (128, BF16 | {"fp8": True}),
        (64, FP16 | {"window": 700, "softcap": 1.5, "sinks": True}),
        (192, BF16 | {"value_dim": 128}),
        (512, BF16),
        (64, FP32),
    ],
)
def test_attention(dim, options):
    # Long enough that a strand has two stretches.
    case = attention_case([(0, 8300)], 4, 2, dim, **options)
    torch.cuda.empty_cache()  # the oracle's scores take gigabytes
    check(case.expected, cases.attention_results, case)
