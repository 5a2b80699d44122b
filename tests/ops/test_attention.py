"""`paged_attention` against dense attention."""

import pytest
import torch

from compiled_lora.ops.attention import paged_attention
from compiled_lora.ops.quantize_kv import quantize_kv
from tests.devices import DEVICES
from tests.ops import isolation
from tests.ops.cases import TOLERANCE, assert_close, attention_case, from_e4m3, quantize_kv_results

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
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("dtype", "dim", "features"),
    [
        (torch.bfloat16, 128, {}),
        (torch.float16, 64, {"window": 70, "softcap": 1.5, "sinks": True}),
        (torch.float32, 24, {"value_dim": 40}),
    ],
)
def test_an_fp8_cache(device, batch, dtype, dim, features):
    options = {"fp8": True, "dtype": dtype, "device": device}
    case = attention_case(BATCHES[batch], 8, 2, dim, **features, **options)
    if dtype == torch.bfloat16:
        case.move_scale_to_queries(2.0**30)  # beyond float16, in which the kernel multiplies
    case.check()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "dim", "features"),
    [
        (torch.bfloat16, 128, {}),
        (torch.bfloat16, 256, {"window": 70, "fp8": True}),
        (torch.float32, 24, {"window": 70, "softcap": 1.5, "sinks": True, "value_dim": 40}),
    ],
)
@pytest.mark.parametrize("span", [(0, 30), (5, 1200)])
def test_rows_of_a_two_way_span_see_one_another(device, dtype, dim, features, span):
    options = {"two_way": span, "dtype": dtype, "device": device}
    attention_case([(0, 1300), (63, 1), (100, 33)], 4, 2, dim, **features, **options).check()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("place", ["query", "key", "value"])
def test_nan_reaches_no_earlier_row_from_an_fp8_cache(device, place):
    options = {"fp8": True, "dtype": torch.bfloat16, "device": device}
    isolation.check_attention(None, place, torch.nan, heads=8, dim=128, **options)


@pytest.mark.gpu
def test_a_task_keeps_its_queries_while_the_next_ones_arrive():
    """A race shows only now and then, and most in short tasks that follow each other."""
    prompts = [(0, 101 + 10 * (index % 9)) for index in range(36)]
    case = attention_case(prompts, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    for cache in case.arguments[2:4]:
        cache.nan_to_num_()  # or the slow path would space the tasks out
    case.check()
    first = case.run().clone()
    assert sum((case.run() != first).any() for _ in range(5000)) == 0


def test_an_fp8_cache_needs_its_scales():
    with pytest.raises(ValueError, match="takes kv_scales with an FP8 cache"):
        paged_attention(*attention_case([(3, 1)], fp8=True).arguments[:-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_quantize_kv_rounds_to_nearest_and_saturates(device, dtype):
    for actual, expected in quantize_kv_results(quantize_kv, dtype, device):
        assert_close(actual, expected)
    x = torch.tensor([[[17, 19, 470, -6e4, torch.inf, torch.nan]]], dtype=dtype, device=device)
    arguments = (x, x, torch.tensor([1.0, 2.0], device=device))
    stored = from_e4m3(torch.cat(quantize_kv(*arguments))[:, 0])
    assert stored[:, :-1].tolist() == [[16, 20, 448, -448, 448], [8, 10, 240, -448, 448]]
    assert stored[:, -1].isnan().all()
    torch.library.opcheck(quantize_kv, arguments)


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
