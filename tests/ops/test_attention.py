"""`paged_attention` against dense attention."""

import pytest
import torch

from compiled_lora.ops.attention import paged_attention
from tests.devices import DEVICES
from tests.ops.cases import TOLERANCE, assert_close, attention_case

BATCHES = {
    "one long decode": [(2500, 1)],
    "many decodes": [(7 * i, 1) for i in range(140)],
    "mixed": [(0, 300), (63, 1), (64, 1), (100, 33), (0, 1)],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "window"),
    [
        *[(dtype, 8, 2, 128, 0) for dtype in TOLERANCE],
        (torch.float32, 6, 2, 24, 70),
        (torch.bfloat16, 3, 3, 64, 70),
    ],
)
def test_matches_dense_attention(device, batch, dtype, heads, kv_heads, dim, window):
    attention_case(BATCHES[batch], heads, kv_heads, dim, window, dtype=dtype, device=device).check()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 24), (torch.bfloat16, 256)])
def test_soft_capping_and_sinks(device, batch, dtype, dim):
    options = {"softcap": 1.5, "sinks": True, "dtype": dtype, "device": device}
    attention_case(BATCHES[batch], 4, 2, dim, 200, **options).check()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", ["one long decode", "mixed"])
@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [(torch.bfloat16, 192, 128), (torch.bfloat16, 512, 512), (torch.float32, 512, 24)],
)
def test_wide_and_unequal_heads_in_a_shared_bank(device, batch, dtype, dim, value_dim):
    options = {"value_dim": value_dim, "dtype": dtype, "device": device}
    attention_case(BATCHES[batch], 4, 2, dim, **options).check()


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    arguments = attention_case([(3, 1), (0, 5)], device=device).arguments
    for cache in arguments[2:4]:
        cache.nan_to_num_()
    torch.library.opcheck(paged_attention, arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_a_key_whose_scores_overflow_spoils_no_earlier_row(device):
    case = attention_case([(30, 50)], dtype=torch.float32, device=device)
    _, q, keys, *_ = case.arguments
    keys[case.slots[40]] = q[0, 0].sign() * torch.finfo(keys.dtype).max
    assert_close(case.run(None)[:40], case.expected[:40])
