"""The fused RMSNorm op, against float64."""

import pytest
import torch

from compiled_lora.ops.norm import add_rms_norm
from tests.devices import DEVICES
from tests.ops.cases import assert_close, mixture_norm_results, norm_results

pytestmark = pytest.mark.parametrize("device", DEVICES)


def checked(terms, weight, eps, offset, mixture=None):
    arguments = (terms, weight.to_list(), eps, offset, mixture)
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


def test_a_mixtures_weighted_sum_is_a_term(device):
    for actual, expected in mixture_norm_results(
        checked, 7, 72, dtype=torch.float16, device=device
    ):
        assert_close(actual, expected)
