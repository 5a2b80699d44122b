"""What only a real card can show."""

import dataclasses
import shutil
import subprocess
import sys

import pytest
import torch

from compiled_lora.ops.lora import fused_linear, fused_swiglu
from compiled_lora.ops.quantized import quantize_rows, quantized_linear, quantized_swiglu
from tests.ops.cases import MANY_TILES, assert_close, linear_case
from tests.ops.quantized_cases import KINDS, quantized_case

gpu = pytest.importorskip("compiled_lora.ops.kernels.gpu")
pytestmark = pytest.mark.gpu


def test_every_setting_matches_dense_weights():
    from tests.ops.settings import launch_each_setting

    card = gpu.Gpu.of(torch.device("cuda", 0))
    with gpu.building():
        launch_each_setting(card, torch.bfloat16, "cuda", 300)
    for actual, expected in launch_each_setting(card, torch.bfloat16, "cuda", 300):
        assert_close(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("kind", KINDS)
def test_every_setting_matches_a_quantized_weights_values(kind):
    from tests.ops.quantized_settings import launch_each_quantized_setting

    card = gpu.Gpu.of(torch.device("cuda", 0))
    for dtype, adapted in ((torch.bfloat16, True), (torch.float16, False)):
        arguments = (card, dtype, "cuda", [kind], 300, adapted)
        with gpu.building():
            launch_each_quantized_setting(*arguments)
        for actual, expected in launch_each_quantized_setting(*arguments):
            assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [3, 30, 2100])
def test_a_program_takes_many_blocks_in_turn(tokens, dtype):
    options = {"dtype": dtype, "device": "cuda"}
    case = linear_case(tokens, 272, (17_000, 17_000), MANY_TILES, **options)
    for actual, expected in zip(fused_linear(*case.arguments), case.expected, strict=True):
        assert_close(actual, expected)
    assert_close(fused_swiglu(*case.arguments), case.swiglu)


@pytest.mark.parametrize("kind", ["dense", "int4"])
def test_a_lone_row_may_be_a_transposed_column(kind):
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    if kind == "dense":
        case, ops = linear_case(1, 512, (256, 256), **options), (fused_linear, fused_swiglu)
    else:
        case = quantized_case(KINDS[kind], 1, 512, (256, 256), **options)
        ops = (quantized_linear, quantized_swiglu)
    transposed = dataclasses.replace(case, x=case.x.view(-1, 1).T)
    assert transposed.x.stride() == (1, 1)
    for op in ops:
        torch.testing.assert_close(op(*transposed.arguments), op(*case.arguments), rtol=0, atol=0)


def test_a_weight_that_was_only_just_computed_is_waited_for():
    x, mixer = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda") / 8
    graph = torch.cuda.CUDAGraph()

    def chain():
        return fused_linear(x[:1], fused_linear(x, [mixer], [], []), [], [])[0]

    chain()
    with torch.cuda.graph(graph):
        y = chain()
    for _ in range(5):
        mixer.normal_(std=1 / 8)
        graph.replay()
        assert_close(y, x[:1].double() @ (x @ mixer.T).double().T)


def dense_linear(tokens):
    case = linear_case(tokens, 4096, (4096,), dtype=torch.bfloat16, device="cuda")

    def linear(x, scales):
        return fused_linear(
            *dataclasses.replace(case, x=x, scales=scales).arguments, reads_ahead=True
        )

    return case, linear


def quantized(kind, tokens):
    case = quantized_case(KINDS[kind], tokens, 4096, (4096,), dtype=torch.bfloat16, device="cuda")

    def linear(x, scales):
        rows = quantize_rows(x) if case.rows else None
        lora = case.lora._replace(scales=scales)
        return quantized_linear(*dataclasses.replace(case, x=x, rows=rows, lora=lora).arguments)

    return case, linear


@pytest.mark.parametrize("kind", ["dense", "fp8", "int4"])
@pytest.mark.parametrize("tokens", [1, 32, 200, 3000])
def test_dependent_launch_changes_no_bit(monkeypatch, tokens, kind):
    case, linear = dense_linear(tokens) if kind == "dense" else quantized(kind, tokens)

    def chain():
        """Each linear reads the last one's output and reuses the memory of the one before."""
        x = case.x
        for scales in (case.scales, case.scales, case.scales[:0]) * 4:
            (x,) = linear(x, scales)
        return x

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapped = chain()
    serial = dataclasses.replace(gpu.Gpu.of(case.x.device), dependent_launch=False)
    monkeypatch.setattr(gpu.Gpu, "of", lambda _: serial)
    expected = chain()
    for _ in range(20):
        graph.replay()
        assert torch.equal(overlapped, expected)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("kind", ["dense", *KINDS])
def test_compute_sanitizer_finds_nothing(monkeypatch, kind):
    # With torch's caching allocator, a stray access would land in memory that looks allocated.
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    program = [sys.executable, "-m", "tests.ops.sanitized", kind]
    # This fills Triton's cache. The sanitizer can stall while threads start the assembler.
    subprocess.run(program, check=True, timeout=600)
    command = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name"]
    command += [
        "regex=^(shrink|linear|swiglu|activation|experts|top_k|routes|attention|norm|rotary|gate"
        "|gemm|prefill|two_way|score|narrow|draw|(de)?quantize(_kv)?|(conv|scan)_[a-z]+)_k",
    ]
    result = subprocess.run([*command, *program], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout
