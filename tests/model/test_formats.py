import pytest
import torch

from compiled_lora.model.formats import DenseWeight, PerExpertWeight
from compiled_lora.model.shard import Shard

VALUES = torch.arange(3 * 8 * 6.0).view(3, 8, 6)


@pytest.mark.parametrize(
    "weight", [DenseWeight(VALUES), PerExpertWeight([expert.chunk(2) for expert in VALUES])]
)
def test_each_format_gives_the_same_values_shards_and_size(weight):
    assert (weight.shape, weight.nbytes) == (VALUES.shape, VALUES.nbytes)
    assert torch.equal(weight.dequantize(), VALUES)
    assert torch.equal(weight.dequantize(expert=2), VALUES[2])
    both_halves, inputs = Shard(dim=-2, length=4, size=2), Shard(dim=-1, length=6, size=3)
    assert torch.equal(weight.shard(both_halves, rank=1).dequantize(), VALUES[:, [2, 3, 6, 7]])
    assert torch.equal(weight.shard(inputs, rank=1).dequantize(), VALUES[..., 3:])
