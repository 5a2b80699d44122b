"""Shrink, expand and the fused linears, against dense weights."""

import dataclasses
import importlib

import pytest
import torch

from compiled_lora.ops.lora import fused_linear, fused_swiglu, lora_expand, lora_shrink
from tests.devices import DEVICES
from tests.ops.cases import TOLERANCE, assert_close, linear_case


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("tokens", "ordered"), [(1, True), (37, True), (37, False), (300, True)])
def test_fused_and_unfused_match_dense_weights(device, dtype, tokens, ordered):
    case = linear_case(tokens, dtype=dtype, device=device, ordered=ordered)
    for part, y in enumerate(fused_linear(*case.arguments)):
        assert_close(y, case.expected[part])
        lora = (case.pool, case.tile_tables[part], case.spans, case.scales)
        base = torch.nn.functional.linear(case.x, case.weights[part], case.biases[part])
        assert_close(lora_expand(base, lora_shrink(case.x, *lora), *lora), case.expected[part])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [1, 600])
def test_swiglu(device, tokens):
    case = linear_case(tokens, outputs=(200, 200), dtype=torch.float16, device=device)
    assert_close(fused_swiglu(*case.arguments), case.swiglu)
    case.pool.nan_to_num_()
    torch.library.opcheck(fused_swiglu, case.arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_need_no_alignment(device):
    case = linear_case(9, 37, (19, 5), dtype=torch.float16, device=device)
    for y, expected in zip(fused_linear(*case.arguments), case.expected, strict=True):
        assert_close(y, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_no_scales_means_no_adapters(device):
    case = linear_case(12, device=device, bias=False)
    case = dataclasses.replace(case, scales=case.scales[:0])
    assert_close(fused_linear(*case.arguments)[0], case.x.double() @ case.weights[0].double().T)


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    case = linear_case(5, device=device)
    case.pool.nan_to_num_()
    lora = (case.pool, case.tile_tables[0], case.spans, case.scales)
    y, h = case.expected[0].float(), lora_shrink(case.x, *lora)
    torch.library.opcheck(lora_shrink, (case.x, *lora))
    torch.library.opcheck(lora_expand, (y, h, *lora))
    torch.library.opcheck(fused_linear, case.arguments)
    torch.library.opcheck(fused_linear, (case.x, case.weights, [], []))


def test_the_top_level_name_is_refused():
    with pytest.raises(ImportError, match=r"compiled_lora\.ops"):
        importlib.import_module("ops")
