"""The Triton kernels, checked without a GPU."""

import pytest

from tests.processes import run_python

pytest.importorskip("triton")


@pytest.mark.long
@pytest.mark.parametrize("tests", ["interpreted interpreted_sample", "interpreted_quantized"])
def test_kernels_are_right_in_the_interpreter(tests):
    files = [f"tests/ops/{name}.py" for name in tests.split()]
    output = run_python("-m", "pytest", "-q", *files, TRITON_INTERPRET="1")
    assert " passed" in output
    assert "skipped" not in output


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "gfx942"])
def test_kernels_build_for(target):
    architecture, *kernels = run_python("-m", "tests.ops.cross_compile", target).split()
    assert architecture == target
    everywhere = ["activation", "attention", "experts", "linear", "routes", "shrink"]
    everywhere += ["norm", "rotary", "top_k", "two_way", "conv_decode", "conv_prefill"]
    everywhere += ["scan_decode", "scan_prepare", "scan_prefill", "quantize", "dequantize"]
    if target not in ("sm_89", "sm_100"):
        everywhere += ["score", "narrow", "draw"]
    assert set(kernels) >= {f"{name}_kernel" for name in everywhere}
    for name in ("gate", "swiglu", "gemm", "prefill"):
        assert (f"{name}_kernel" in kernels) == (target == "sm_90")
