"""The kernels in Triton's interpreter. `test_kernels` runs this file with TRITON_INTERPRET=1."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from compiled_lora.ops.experts import expert_linear, expert_routes, route_top_k
from compiled_lora.ops.invariance import batch_invariant
from compiled_lora.ops.kernels import (
    attention,
    experts,
    gpu,
    lora,
    norm,
    rotary,
    routing,
    strands,
    tuning,
)
from compiled_lora.ops.kernels.counters import Counters
from compiled_lora.ops.kernels.fp8 import widen_e4m3
from compiled_lora.ops.kernels.quantize_kv import quantize_kv
from compiled_lora.ops.kernels.tuning import LinearConfig, ShrinkConfig, Tuning
from tests.ops import invariance_cases, isolation, recurrent_cases
from tests.ops.cases import (
    MANY_TILES,
    assert_close,
    attention_case,
    experts_case,
    fp8_rotary_results,
    from_e4m3,
    linear_case,
    mixture_norm_results,
    norm_results,
    quantize_kv_results,
    rotary_results,
)

DTYPES = [torch.float32, torch.float16]  # the interpreter's bf16 products are wrong


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(gpu.Gpu, "of", lambda _: gpu.Gpu(-1, "none", 8, 200_000, False))
    patch_tensor = interpreter._patch_lang_tensor  # noqa: SLF001 (no public hook)

    def patch_loop_bounds(tensor, scope):
        """Triton 3.6 turns a one-element array into an int in a way that NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def splat(builder, kind, scalar, original=interpreter.InterpreterBuilder.create_splat):
        """Triton 3.9 spreads a comparison in its operands' type, and then refuses it as a mask."""
        spread = original(builder, kind, scalar)
        if scalar.data.dtype == bool:
            spread.data = spread.data.astype(bool)
        return spread

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_loop_bounds)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat)


FUSED = [
    LinearConfig(True, 16, 32, 32, 32, transposed=True),
    LinearConfig(True, 32, 16, 64, 16, persistent=True),
    LinearConfig(True, 16, 64, 32, 64, transposed=True, descriptors=True),
    LinearConfig(True, 32, 32, 32, 16, descriptors=True, persistent=True),
]


@pytest.mark.parametrize("config", FUSED)
@pytest.mark.parametrize(
    ("tokens", "dtype", "ordered"), [(1, torch.float32, True), (37, torch.float16, False)]
)
def test_fused_linear(monkeypatch, config, tokens, dtype, ordered):
    row = Tuning(1, 1, config, config, ShrinkConfig(16 if ordered else 32, 64, lanes=2))
    monkeypatch.setattr(lora, "tuned_rows", lambda *_: [row])
    case = linear_case(tokens, dtype=dtype, ordered=ordered)
    for y, expected in zip(lora.linear(*case.arguments[:3], case.lora), case.expected, strict=True):
        assert_close(y, expected)
    (y,) = lora.linear(case.x, case.weights[:1], [], None)
    assert_close(y, case.x.double() @ case.weights[0].double().T)


@pytest.mark.parametrize(("block_m", "band"), [(16, 4), (32, 1)])
def test_programs_divide_a_shrinks_work(monkeypatch, block_m, band):
    row = Tuning(1, 1, FUSED[1], FUSED[1], ShrinkConfig(block_m, 64, lanes=3, parts=2, band=band))
    monkeypatch.setattr(lora, "tuned_rows", lambda *_: [row])
    case = linear_case(75, inputs=144, outputs=(16, 16, 16))
    for y, expected in zip(lora.linear(*case.arguments[:3], case.lora), case.expected, strict=True):
        assert_close(y, expected)
    assert not Counters.of(case.x.device).shrink.any()


def test_norm_of_a_mixture():
    for actual, expected in mixture_norm_results(norm.add_rms_norm, 3, 40):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "is_invariant"), [(21, False), (300, False), (9, True)])
def test_shrink_then_expand(dtype, tokens, is_invariant):
    case = linear_case(tokens, inputs=37, outputs=(19, 70), dtype=dtype)
    ys = lora.base_outputs(case.x, case.weights, case.biases)
    for y, table, expected in zip(ys, case.tile_tables, case.expected, strict=True):
        h = torch.full((tokens, 48), torch.nan, dtype=dtype)
        one = case.lora._replace(tile_tables=[table])
        with batch_invariant(is_invariant):
            lora.shrink_into(h, case.x, one)
            lora.expand_into(y, h, one)
        assert_close(y, expected)


def test_more_tiles_than_one_lookup(monkeypatch):
    row = Tuning(1, 1, FUSED[2], FUSED[2], ShrinkConfig(16, 64, lanes=2))
    monkeypatch.setattr(lora, "tuned_rows", lambda *_: [row])
    monkeypatch.setattr(tuning, "table", lambda *_: [row])
    case = linear_case(9, outputs=(24, 24), ranks=MANY_TILES)
    for y, expected in zip(lora.linear(*case.arguments[:3], case.lora), case.expected, strict=True):
        assert_close(y, expected)
    assert_close(lora.swiglu(*case.arguments[:3], case.lora), case.swiglu)
    case = experts_case(5, experts=3, ranks=MANY_TILES)
    assert_close(experts.expert_linear(*case.for_kernels()), case.expected)


@pytest.mark.parametrize("config", [*FUSED[2:], LinearConfig()])
def test_swiglu(monkeypatch, config):
    rows = {"swiglu": config, "linear": FUSED[0]}
    shrink = ShrinkConfig(16, 64, lanes=2)
    monkeypatch.setattr(
        lora, "tuned_rows", lambda _, op, *__: [Tuning(1, 1, rows[op], rows[op], shrink)]
    )
    case = linear_case(37, outputs=(72, 72))
    assert_close(lora.swiglu(*case.arguments[:3], case.lora), case.swiglu)


@pytest.mark.parametrize("config", FUSED)
@pytest.mark.parametrize(("tokens", "shares_rows"), [(1, True), (45, True), (20, False)])
def test_experts(monkeypatch, config, tokens, shares_rows):
    row = Tuning(1, 1, config, config, ShrinkConfig(16, 64, lanes=2))
    monkeypatch.setattr(tuning, "table", lambda *_: [row])
    case = experts_case(tokens, shares_rows=shares_rows)
    assert_close(experts.expert_linear(*case.for_kernels()), case.expected)
    assert_close(experts.expert_linear(*case.for_kernels(), is_gated=True), case.swiglu)
    plain = experts.expert_linear(*case.for_kernels()[:4], None)
    assert_close(plain, expert_linear(*case.arguments[:5], []).double())


@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_routing(tokens):
    scores = torch.randn(tokens, 11)
    values, choices = routing.top_k(scores, 3)
    torch.testing.assert_close((values, choices), tuple(scores.topk(3)))
    torch.testing.assert_close(routing.routes(choices, 11), expert_routes(choices, 11))
    repeated = torch.randint(11, (tokens, 3))
    torch.testing.assert_close(routing.routes(repeated, 11), expert_routes(repeated, 11))
    for softmax in (False, True):
        arguments = (scores.abs(), 3, softmax, True)
        chosen, routes = routing.route_top_k(*arguments)
        torch.testing.assert_close((*chosen, *routes), route_top_k(*arguments))
    torch.testing.assert_close(routing.top_k(scores, 3, True), tuple(scores.softmax(-1).topk(3)))
    odd = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5, [1, 2, 2, 1, 2]])
    assert routing.top_k(odd, 2)[1].tolist() == [[0, 1], [0, 1], [1, 2]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize(
    "requests",
    [
        [(200, 1)],
        [(0, 1), (63, 1), (64, 1), (130, 1), (5, 1)],
        [(9 * i, 1) for i in range(9)],
        [(0, 131), (90, 1), (100, 33)],
    ],
    ids=["split", "whole", "many", "mixed"],
)
def test_attention(requests, window, dtype):
    options = {"softcap": 1.5, "sinks": True, "value_dim": 40} if window else {}
    attention_case(requests, window=window, dtype=dtype, **options).check(attention.attend)


@pytest.mark.parametrize("features", [{}, {"window": 20, "sinks": True, "fp8": True}])
def test_two_way_attention(monkeypatch, features):
    monkeypatch.setattr(attention, "_TWO_WAY_PROGRAMS", 2)  # so that each takes several blocks
    case = attention_case([(70, 110), (9, 1)], 2, 1, 24, two_way=(3, 100), **features)
    case.check(attention.attend)


@pytest.mark.parametrize("window", [0, 150])
def test_attention_in_strands(monkeypatch, window):
    monkeypatch.setattr(strands, "STRETCH_TOKENS", tl.constexpr(64))
    monkeypatch.setattr(strands, "NUM_STRANDS", tl.constexpr(4))
    # A CPU's float32 GEMM rounds by a row's place in the block, as tensor cores do not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b).astype(dtype))
    options = {"softcap": 1.5, "sinks": True, "value_dim": 40} if window else {}
    case = attention_case([(0, 330)], 2, 1, 24, window, dtype=torch.float16, **options)
    with batch_invariant():
        results = invariance_cases.attention_results(case, num_many=10)
    assert_close(results["whole"][0], case.expected)
    assert invariance_cases.differences(results) == {}


@pytest.mark.parametrize(
    ("dtype", "window"), [(torch.float32, 70), (torch.float16, 0), (torch.bfloat16, 70)]
)
def test_attention_over_an_fp8_cache(dtype, window):
    options = {"softcap": 1.5, "sinks": True, "value_dim": 40} if window else {}
    case = attention_case([(30, 70), (200, 1)], 2, 1, 24, window, fp8=True, dtype=dtype, **options)
    if dtype == torch.bfloat16:
        case.move_scale_to_queries(2.0**30)
    case.check(attention.attend)


@pytest.mark.parametrize("place", ["key", "value"])
def test_nan_reaches_no_earlier_row_from_an_fp8_cache(place):
    isolation.check_attention(attention.attend, place, torch.nan, heads=1, kv_heads=1, fp8=True)


@triton.jit
def widen_every_byte(out):
    codes = tl.arange(0, 256)
    tl.store(out + codes, widen_e4m3(codes.to(tl.uint8), tl.float32))


def test_conversions_of_e4m3_are_exact():
    widen_every_byte[(1,)](numbers := torch.empty(256))
    exact = from_e4m3(torch.arange(256).byte()).float()
    torch.testing.assert_close(numbers, exact, atol=0, rtol=0, equal_nan=True)
    results = fp8_rotary_results(rotary.rotate_and_cache, 4, 18, 9, 24, dtype=torch.float32)
    for dtype in (torch.float16, torch.bfloat16):
        results += quantize_kv_results(quantize_kv, dtype)
    for actual, expected in results:
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", recurrent_cases.OPS)
def test_recurrent_ops(op, dtype):
    recurrent_cases.recurrent_case(op, heads=2, key_heads=1, dtype=dtype).check(kernels=True)
    recurrent_cases.check_isolation(op, kernels=True, heads=2, value_dim=16, width=3, dtype=dtype)


def test_gate(monkeypatch):
    config = LinearConfig(True, 1, 4, 64, gemv=True)
    monkeypatch.setattr(
        lora, "choose_settings", lambda *_: Tuning(1, 1, config, config, ShrinkConfig())
    )
    case = linear_case(5, outputs=(7,), dtype=torch.float16)
    (y,) = lora.linear(*case.arguments[:3], case.lora, "gate", torch.float32)
    assert_close(y, case.expected[0])


@pytest.mark.parametrize("more", [False, True])
def test_norm_and_rotary(more):
    results = norm_results(norm.add_rms_norm, 4, 72, more)
    for actual, expected in results + rotary_results(rotary.rotate_and_cache, 4, 18, 9, 24, more):
        assert_close(actual, expected)


@pytest.mark.parametrize("place", isolation.PLACES)
@pytest.mark.parametrize("config", [*FUSED[1:3], LinearConfig(True, 1, 16, 128, gemv=True)])
def test_nan_stays_in_its_rows_of_a_linear(monkeypatch, config, place):
    row = Tuning(1, 1, config, config, ShrinkConfig(16, 64))
    monkeypatch.setattr(lora, "choose_settings", lambda *_: row)
    case = linear_case(6, 32, (16,), ordered=False, dtype=torch.float16)
    isolation.check_linear(lambda c: lora.linear(*c.arguments[:3], c.lora), case, place, torch.nan)


@pytest.mark.parametrize("place", ["row", "A"])
def test_nan_stays_in_its_rows_of_swiglu_and_of_experts(monkeypatch, place):
    row = Tuning(1, 1, FUSED[2], FUSED[2], ShrinkConfig(16, 64))
    monkeypatch.setattr(lora, "choose_settings", lambda *_: row)
    monkeypatch.setattr(tuning, "table", lambda *_: [row])
    case = linear_case(6, 32, (16, 16), ordered=False)
    isolation.check_linear(
        lambda c: [lora.swiglu(*c.arguments[:3], c.lora)], case, place, torch.nan
    )
    case = experts_case(6, experts=3)
    isolation.check_experts(
        lambda c: experts.expert_linear(*c.for_kernels()), case, place, torch.nan
    )


@pytest.mark.parametrize("poison", isolation.POISONS)
def test_nan_stays_in_its_rows_of_the_small_kernels(poison):
    isolation.check_top_k(routing.top_k, poison)
    isolation.check_norm(norm.add_rms_norm, poison)
    isolation.check_rotary(rotary.rotate_and_cache, poison)


@pytest.mark.parametrize(
    ("place", "poison", "window"),
    [
        ("query", torch.nan, 0),
        ("key", torch.nan, 20),
        ("value", torch.nan, 0),
        ("value", torch.inf, 20),
    ],
)
def test_nan_reaches_no_earlier_row_in_attention(place, poison, window):
    isolation.check_attention(attention.attend, place, poison, heads=2, kv_heads=1, window=window)
