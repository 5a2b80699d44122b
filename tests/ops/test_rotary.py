"""The op for RoPE and the KV write, against float64."""

import pytest
import torch

from compiled_lora.ops.rotary import rotate_and_cache
from tests.devices import DEVICES
from tests.ops.cases import assert_close, fp8_rotary_results, rotary_results

pytestmark = pytest.mark.parametrize("device", DEVICES)


def checked(q, k, v, cos, sin, keys, values, slots, q_weight, k_weight, *rest):
    weights = [weight.to_list() if weight else [] for weight in (q_weight, k_weight)]
    arguments = (q, k, v, cos, sin, keys, values, slots, *weights, *rest)
    torch.library.opcheck(rotate_and_cache, arguments)
    return rotate_and_cache(*arguments)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 32, 8, 128), torch.bfloat16), ((50, 27, 9, 24), torch.float32)]
)
def test_rotate_and_cache(device, shape, dtype, normed):
    for actual, expected in rotary_results(checked, *shape, normed, dtype=dtype, device=device):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_fp8_cache(device, dtype):
    for actual, expected in fp8_rotary_results(checked, 50, 27, 9, 24, dtype=dtype, device=device):
        assert_close(actual, expected)
