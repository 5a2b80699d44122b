"""The public `lora_linear`, in a user's own module."""

from unittest import mock

import pytest
import torch

from compiled_lora.ops import indexed, lora_linear
from tests.devices import DEVICES
from tests.ops.cases import assert_close


class UsersLayer(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        torch.manual_seed(rank)
        self.base = torch.nn.Linear(48, 40).requires_grad_(False)
        self.a = torch.nn.Buffer(torch.randn(3, rank, 48) / 7)
        self.b = torch.nn.Buffer(torch.randn(3, 40, rank) / 7)
        self.scale = torch.nn.Buffer(torch.tensor([0.5, 2.0, -1.0]))

    def forward(self, x, indices):
        weight, bias = self.base.weight, self.base.bias
        return lora_linear(x, weight, self.a, self.b, indices, bias=bias, scale=self.scale)

    def expected(self, x, indices):
        delta = torch.einsum("tk,trk,tnr->tn", x, self.a[indices], self.b[indices])
        return self.base(x) + delta * (self.scale[indices] * (indices >= 0))[:, None]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rank", [3, 16, 32])
def test_each_row_gets_its_adapter(device, rank):
    layer = UsersLayer(rank).to(device)
    x = torch.randn(2, 3, 48, device=device)
    indices = torch.tensor([[2, -1, 0], [1, 2, -1]], device=device)
    assert_close(layer(x, indices).view(6, 40), layer.expected(x.view(6, 48), indices.flatten()))


@pytest.mark.parametrize("device", DEVICES)
def test_compiles_as_one_graph_in_a_users_module(device):
    layer = UsersLayer(24).to(device)
    compiled = torch.compile(layer, fullgraph=True)
    for tokens in (5, 9):
        x = torch.randn(tokens, 48, device=device)
        indices = torch.arange(tokens, device=device) % 4 - 1
        assert_close(compiled(x, indices), layer.expected(x, indices))


@pytest.mark.parametrize("device", DEVICES)
def test_a_bias_may_have_a_stride(device):
    options = {"dtype": torch.float16, "device": device}
    x, weight = torch.randn(2, 64, 64, **options) / 8
    a, b = torch.randn(1, 16, 64, **options) / 8, torch.randn(1, 64, 16, **options) / 8
    bias = torch.randn(64, 2, **options)[:, 0]
    operands = (x, weight, a, b, torch.zeros(64, dtype=torch.long, device=device))
    with mock.patch.object(indexed, "fused_linear", wraps=indexed.fused_linear) as op:
        y = lora_linear(*operands, bias=bias)
    (given,) = op.call_args.args[2]
    assert given.is_contiguous(), "the kernels take no stride for it"
    assert torch.equal(y, lora_linear(*operands, bias=bias.contiguous()))


@pytest.mark.gpu
def test_indices_may_change_under_a_cuda_graph():
    layer = UsersLayer(16).cuda()
    x, indices = torch.randn(4, 48).cuda(), torch.zeros(4, dtype=torch.long).cuda()
    layer(x, indices)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, indices)
    for choice in ([2, -1, 1, 1], [-1, -1, -1, -1]):
        indices.copy_(torch.tensor(choice))
        graph.replay()
        assert_close(y, layer.expected(x, indices))


@pytest.mark.parametrize("index", [3, -2])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        UsersLayer(16)(torch.randn(1, 48), torch.tensor([index]))


def test_a_wrong_shape_is_named():
    layer = UsersLayer(16)
    layer.b = layer.b.transpose(1, 2)
    with pytest.raises(ValueError, match=r"lora_b has shape \(3, 16, 40\)"):
        layer(torch.randn(1, 48), torch.tensor([0]))
