"""The router's linear, as the engine's op and as the public `gate_linear`."""

import pytest
import torch
import torch.nn.functional as F

from compiled_lora.ops import gate_linear
from compiled_lora.ops.gate import gate_gemm
from tests.devices import DEVICES
from tests.ops.cases import assert_close, linear_case

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "experts"), [(1, 8), (16, 128), (9, 5), (3000, 128)])
def test_with_a_bias_and_lora(device, out_dtype, tokens, experts):
    case = linear_case(tokens, 512, (experts,), dtype=torch.bfloat16, device=device)
    x, (weight,), (bias,), *lora = case.arguments
    logits = gate_gemm(x, weight, bias, out_dtype, *lora)
    assert logits.dtype == out_dtype
    assert_close(logits, case.expected[0], torch.bfloat16)
    exact = F.linear(x.double(), weight.double(), bias.double())
    is_unrounded = device == "cuda" and out_dtype == torch.float32
    plain = gate_linear(x, weight, bias, out_dtype=out_dtype)
    assert_close(plain, exact, torch.float32 if is_unrounded else torch.bfloat16)


def test_in_a_users_own_compiled_function(device):
    x, weight = torch.randn(2, 3, 32, device=device), torch.randn(6, 32, device=device)
    compiled = torch.compile(gate_linear, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, weight), F.linear(x, weight))
    torch.library.opcheck(gate_gemm, (x[0].half(), weight.half(), None, torch.float32, []))
    with pytest.raises(ValueError, match="out_dtype must be"):
        gate_linear(x, weight, out_dtype=torch.float16)
    with pytest.raises(ValueError, match="must be"):
        gate_linear(x, weight.T)
