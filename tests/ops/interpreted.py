"""The kernels in Triton's interpreter. `test_kernels` runs this file with TRITON_INTERPRET=1."""

import pytest
import torch
from triton.runtime import interpreter

from compiled_lora.ops.kernels import attention, gpu, lora, tuning
from compiled_lora.ops.kernels.tuning import LinearConfig, ShrinkConfig, Tuning
from tests.ops.cases import assert_close, attention_case, linear_case

DTYPES = [torch.float32, torch.float16]  # the interpreter's bf16 products are wrong


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda _: gpu.Gpu(-1, "none", 8, 200_000, False))
    patch_tensor = interpreter._patch_lang_tensor

    def patch_loop_bounds(tensor, scope):
        """Triton 3.6 turns a one-element array into an int in a way that NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_loop_bounds)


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
    row = Tuning(1, 1, config, config, ShrinkConfig(16, 32, lanes=2))
    monkeypatch.setattr(tuning, "table", lambda *_: [row])
    case = linear_case(tokens, dtype=dtype, ordered=ordered)
    for y, expected in zip(lora.adapted_linear(*case.arguments, 48), case.expected, strict=True):
        assert_close(y, expected)
    (y,) = lora.linear(case.x, case.weights[:1], [])
    assert_close(y, case.x.double() @ case.weights[0].double().T)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [21, 300])
def test_shrink_then_expand(dtype, tokens):
    case = linear_case(tokens, inputs=37, outputs=(19, 70), dtype=dtype)
    ys = lora.base_outputs(case.x, case.weights, case.biases)
    h = torch.full((2, tokens, 48), torch.nan, dtype=dtype)
    lora.shrink_into(h, case.x, case.pool, case.tiles, case.spans, case.scales)
    lora.expand_into(ys, h, case.pool, case.tiles, case.spans, case.scales)
    for y, expected in zip(ys, case.expected, strict=True):
        assert_close(y, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize(
    "requests",
    [[(200, 1)], [(0, 1), (63, 1), (64, 1), (130, 1)], [(0, 131), (90, 1), (100, 33)]],
    ids=["split", "whole", "mixed"],
)
def test_attention(requests, window, dtype):
    attention_case(requests, window=window, dtype=dtype).check(attention.attend)
