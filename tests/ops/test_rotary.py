"""The op for RoPE and the KV write, against float64."""

import pytest
import torch

from compiled_lora.ops.rotary import rotate_and_cache
from tests.devices import DEVICES
from tests.ops.cases import assert_close, rotary_results

pytestmark = pytest.mark.parametrize("device", DEVICES)


def checked(*arguments):
    *tensors, q_weight, k_weight, eps, offset = arguments
    weights = [weight.to_list() if weight else [] for weight in (q_weight, k_weight)]
    arguments = (*tensors, *weights, eps, offset)
    torch.library.opcheck(rotate_and_cache, arguments)
    return rotate_and_cache(*arguments)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 32, 8, 128), torch.bfloat16), ((50, 27, 9, 24), torch.float32)]
)
def test_rotate_and_cache(device, shape, dtype, normed):
    for actual, expected in rotary_results(checked, *shape, normed, dtype=dtype, device=device):
        assert_close(actual, expected)
