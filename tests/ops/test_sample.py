import pytest
import torch

from compiled_lora.ops.sample import sample
from tests.devices import DEVICES
from tests.ops.sample_cases import EDGE_CHECKS, KINDS, sample_case


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("vocab_size", "spread"), [(333, 3.0), (9008, 0.1)])
def test_every_kind_of_sample(device, dtype, vocab_size, spread):
    sample_case(vocab_size, [*KINDS, {"is_wanted": 0}], spread, dtype, device).check(sample)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("check", EDGE_CHECKS)
def test_edges(device, check):
    check(sample, device)


def test_the_fake_and_the_schema_describe_it():
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(sample, sample_case(333).arguments(), test_utils=checks)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [0.1, 4.0])
def test_a_full_batch_of_the_largest_vocabulary_draws_what_each_sample_draws_alone(spread):
    case = sample_case(262_144, (KINDS * 20)[:256], spread, torch.bfloat16, "cuda")
    case.check(sample)
    samples, together = case.samples, case.run(sample)
    for own, expected in zip(samples[:40], together, strict=False):
        case.samples = [own]
        num_fields = None if own.wants_logprob else 2
        assert case.run(sample)[0][:num_fields] == expected[:num_fields]
