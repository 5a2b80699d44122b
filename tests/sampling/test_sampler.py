import pytest
import torch

from compiled_lora import SamplingParams
from compiled_lora.sampling.sampler import sample
from compiled_lora.scheduler.plan import Sample
from tests.devices import DEVICES

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])
DRAWS = 2000


def frequencies(device, previous=(0,), **fields):
    """Evenly spaced random numbers give the distribution itself, to within 1 / DRAWS."""
    history = {f"{name}_token_ids": fields.pop(name, ()) for name in ("banned", "prompt", "output")}
    params = SamplingParams(**fields)
    samples = [Sample(i, params, (i + 0.5) / DRAWS, **history) for i in range(DRAWS)]
    logits = (PROBABILITIES.log() + 2).to(device).repeat(DRAWS, 1)
    tokens = sample(logits, samples, torch.tensor(previous, device=device))
    assert torch.equal(logits[0].cpu(), PROBABILITIES.log() + 2), "the raw logits were changed"
    return tokens.cpu().bincount(minlength=5) / DRAWS


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [5, 40, 10, 30, 15]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5}, [25, 1600, 100, 900, 225]),
        ({"top_k": 2}, [0, 40, 0, 30, 0]),
        ({"top_k": 99}, [5, 40, 10, 30, 15]),
        ({"top_p": 0.75}, [0, 40, 0, 30, 15]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 40, 0, 30, 0]),  # top_p is of what top_k leaves
        ({"min_p": 0.2}, [0, 40, 10, 30, 15]),
        ({"logit_bias": {0: 0.693147}, "banned": [1]}, [10, 0, 10, 30, 15]),
    ],
    ids=str,
)
def test_distribution(device, fields, weights):
    expected = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(frequencies(device, **fields), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_penalties(device):
    logits = PROBABILITIES.log() + 2
    logits[0] *= 2  # negative, and in the prompt only
    logits[1] = logits[1] / 2 - 2 * 0.3 - 0.5  # twice in the output, once as a placeholder
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.3, "presence_penalty": 0.5}
    actual = frequencies(device, previous=(4, 1), prompt=[0], output=[1, -2], **penalties)
    torch.testing.assert_close(actual, logits.softmax(0), atol=1e-3, rtol=0)
