"""The fused RMSNorm op, against float64."""

import pytest
import torch

from compiled_lora.ops.norm import add_rms_norm
from tests.devices import DEVICES
from tests.ops.cases import assert_close, norm_results

pytestmark = pytest.mark.parametrize("device", DEVICES)


def checked(terms, weight, eps, offset):
    arguments = (terms, weight.to_list(), eps, offset)
    torch.library.opcheck(add_rms_norm, arguments)
    return add_rms_norm(*arguments)


@pytest.mark.parametrize(
    ("tokens", "width", "summed", "dtype"),
    [
        (1, 4096, True, torch.bfloat16),
        (300, 72, False, torch.float32),
        (7, 2880, True, torch.float16),
    ],
)
def test_add_rms_norm(device, tokens, width, summed, dtype):
    for actual, expected in norm_results(
        checked, tokens, width, summed, dtype=dtype, device=device
    ):
        assert_close(actual, expected)
