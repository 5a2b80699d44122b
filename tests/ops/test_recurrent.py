"""The recurrent ops against their definitions, a token at a time."""

import pytest
import torch

from compiled_lora.ops import recurrent
from tests.devices import DEVICES
from tests.ops.cases import TOLERANCE
from tests.ops.recurrent_cases import OPS, check_isolation, recurrent_case

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_matches_its_definition(device, op, dtype):
    recurrent_case(op, dtype=dtype, device=device).check()


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("causal_conv", {"value_dim": 520, "width": 3}),
        ("gated_delta_rule", {"key_dim": 128, "value_dim": 128}),
        ("selective_scan", {"key_heads": 1, "key_dim": 256, "value_dim": 128}),
        ("selective_scan", {"key_dim": 128, "value_dim": 80}),
    ],
)
def test_at_the_sizes_of_real_models(device, op, sizes):
    recurrent_case(op, [(7, 300), (9, 1)], **sizes, dtype=torch.bfloat16, device=device).check()


def test_the_delta_rule_is_stable_when_a_token_repeats(device):
    recurrent_case("gated_delta_rule", repeats_keys=True, device=device).check()


@pytest.mark.parametrize("op", OPS)
def test_nan_stays_in_its_run(device, op):
    check_isolation(op, device=device)


@pytest.mark.parametrize("op", OPS)
def test_opcheck(device, op):
    case = recurrent_case(op, [(3, 1), (0, 5)], device=device)
    case.state.nan_to_num_()
    torch.library.opcheck(getattr(recurrent, op), case.arguments)
