"""What only a real card can show."""

import dataclasses
import shutil
import subprocess
import sys

import pytest
import torch

from compiled_lora.ops.lora import fused_linear
from tests.ops.cases import assert_close, linear_case

gpu = pytest.importorskip("compiled_lora.ops.kernels.gpu")
tuning = pytest.importorskip("compiled_lora.ops.kernels.tuning")
pytestmark = pytest.mark.gpu


def case_for_each_setting(inputs):
    """Ragged in every dimension, and just inside each row of this card's table."""
    for row in tuning.table(gpu.describe(torch.device("cuda", 0)), torch.bfloat16):
        outputs = (max(row.outputs, 1024) - 416, 200, 208)
        yield linear_case(row.tokens - 1, inputs, outputs, dtype=torch.bfloat16, device="cuda")


def both_variants(case):
    plain = dataclasses.replace(case, scales=case.scales[:0])
    return fused_linear(*case.arguments), fused_linear(*plain.arguments)


def test_every_setting_matches_dense_weights():
    with gpu.building():
        for case in case_for_each_setting(1040):
            both_variants(case)
    for case in case_for_each_setting(1040):
        adapted, plain = both_variants(case)
        for part, weight in enumerate(case.weights):
            assert_close(adapted[part], case.expected[part])
            assert_close(plain[part], case.x.float() @ weight.float().T + case.biases[part])


@pytest.mark.parametrize("tokens", [1, 32, 200, 3000])
def test_dependent_launch_changes_no_bit(monkeypatch, tokens):
    case = linear_case(tokens, 4096, (4096,), dtype=torch.bfloat16, device="cuda")

    def chain():
        """Each linear reads the last one's output and reuses the memory of the one before."""
        x = case.x
        for scales in (case.scales, case.scales, case.scales[:0]) * 4:
            (x,) = fused_linear(*dataclasses.replace(case, x=x, scales=scales).arguments)
        return x

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapped = chain()
    serial = dataclasses.replace(gpu.describe(case.x.device), dependent_launch=False)
    monkeypatch.setattr(gpu, "describe", lambda _: serial)
    expected = chain()
    for _ in range(20):
        graph.replay()
        assert torch.equal(overlapped, expected)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
def test_compute_sanitizer_finds_nothing(monkeypatch):
    # With torch's caching allocator, a stray access would land in memory that looks allocated.
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    command = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name"]
    command += ["regex=^(shrink|linear|attention|merge)_kernel", sys.executable]
    result = subprocess.run([*command, "-m", "tests.ops.sanitized"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout
