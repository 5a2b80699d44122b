"""The fused RMSNorm and RoPE ops, against float64."""

import functools

import pytest
import torch

from compiled_lora.ops.norm import add_rms_norm, rotate_and_cache
from tests.devices import DEVICES
from tests.ops.cases import assert_close, norm_results, rotary_results

pytestmark = pytest.mark.parametrize("device", DEVICES)


def checked(op, *arguments):
    torch.library.opcheck(op, arguments)
    return op(*arguments)


@pytest.mark.parametrize(
    ("tokens", "width", "summed", "dtype"),
    [
        (1, 4096, True, torch.bfloat16),
        (300, 72, False, torch.float32),
        (7, 2880, True, torch.float16),
    ],
)
def test_add_rms_norm(device, tokens, width, summed, dtype):
    run = functools.partial(checked, add_rms_norm)
    for actual, expected in norm_results(run, tokens, width, summed, dtype=dtype, device=device):
        assert_close(actual, expected)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 32, 8, 128), torch.bfloat16), ((50, 27, 9, 24), torch.float32)]
)
def test_rotate_and_cache(device, shape, dtype, normed):
    run = functools.partial(checked, rotate_and_cache)
    for actual, expected in rotary_results(run, *shape, normed, dtype=dtype, device=device):
        assert_close(actual, expected)
