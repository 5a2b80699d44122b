"""Routing and the experts' linear, against dense weights."""

import pytest
import torch

from compiled_lora.ops.experts import (
    expert_linear,
    expert_routes,
    expert_swiglu,
    route_top_k,
    top_k,
)
from tests.devices import DEVICES
from tests.ops.cases import TOLERANCE, assert_close, experts_case

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("tokens", "shares_rows"), [(1, True), (9, False), (700, True)])
def test_matches_dense_weights_and_repeats(device, dtype, tokens, shares_rows):
    case = experts_case(tokens, shares_rows=shares_rows, dtype=dtype, device=device)
    assert_close(expert_linear(*case.arguments), case.expected)
    assert torch.equal(expert_linear(*case.arguments), expert_linear(*case.arguments))


@pytest.mark.parametrize(("tokens", "experts"), [(2, 5), (50, 5), (2000, 40)])
def test_swiglu_and_reading_ahead(device, tokens, experts):
    case = experts_case(tokens, experts, 3, outputs=(264, 264), dtype=torch.bfloat16, device=device)
    assert_close(expert_swiglu(*case.arguments), case.swiglu)
    assert_close(expert_linear(*case.arguments, reads_ahead=True), case.expected)
    with pytest.raises(ValueError, match="two tile tables or none"):
        expert_swiglu(*case.arguments[:5], case.arguments[5][:1], *case.arguments[6:])


def test_sizes_need_no_alignment(device):
    case = experts_case(9, 7, 3, 37, (19,), dtype=torch.float16, device=device)
    assert_close(expert_linear(*case.arguments), case.expected)


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(1, 5, 2), (8, 160, 6), (40, 32, 4), (3000, 128, 8)]
)
def test_routing(device, tokens, experts, k):
    scores = torch.rand(tokens, experts, device=device).argsort().float()
    values, choices = top_k(scores, k)
    torch.testing.assert_close((values, choices), tuple(scores.topk(k)))
    torch.testing.assert_close(top_k(scores / 9, k, True), tuple((scores / 9).softmax(-1).topk(k)))
    order, offsets = expert_routes(choices, experts)
    assert order.tolist() == choices.flatten().argsort(stable=True).tolist()
    assert offsets.diff().tolist() == choices.flatten().bincount(minlength=experts).tolist()
    shares = values / values.sum(-1, keepdim=True)
    torch.testing.assert_close(
        route_top_k(scores, k, False, True), (shares, choices, order, offsets)
    )


def test_opcheck(device):
    case, scores = experts_case(5, device=device), torch.randn(4, 6, device=device)
    case.arguments[6].nan_to_num_()
    torch.library.opcheck(expert_linear, case.arguments)
    torch.library.opcheck(expert_swiglu, case.arguments)
    torch.library.opcheck(route_top_k, (scores, 2, True, True))
    torch.library.opcheck(top_k, (scores, 2))
    torch.library.opcheck(expert_routes, (scores.topk(2).indices, 6))
