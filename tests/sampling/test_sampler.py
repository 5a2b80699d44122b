import itertools
import math
from fractions import Fraction

import pytest
import torch

from compiled_lora import SamplingParams
from compiled_lora.ops.sample_tables import Drawn
from compiled_lora.sampling.sampler import Sampler
from compiled_lora.scheduler.plan import CountRoute, CountUpdate, Sample
from tests.devices import DEVICES

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])
DRAWS = 2000


def bitmask(allowed):
    return bytes([sum(1 << token for token in allowed)])


def sample(logits, samples, allowed=(), prompt=(), output=(), uncounted=(0,), previous=(0,)):
    """The samples all have one grammar, and those with a slot have one history."""
    sampled = torch.zeros(len(samples), dtype=torch.int64, device=logits.device)
    sampled[: len(previous)] = torch.tensor(previous)
    sampler = Sampler(logits.shape[1], 1, sampled)
    sampler.counts.table.zero_()
    sampler.counts.update([CountUpdate(0, prompt, output)])
    step_token_ids = torch.tensor(uncounted, dtype=torch.int32, device=logits.device)
    bitmasks = dict.fromkeys(range(len(samples)), bitmask(allowed)) if allowed else {}
    return Drawn(*sampler.sample(logits, samples, step_token_ids, bitmasks).drawn.cpu().T)


def frequencies(device, banned=(), **fields):
    """Evenly spaced random numbers give the distribution itself, to within 1 / DRAWS."""
    names = ("allowed", "prompt", "output", "uncounted", "previous")
    history = {name: fields.pop(name) for name in names if name in fields}
    params = SamplingParams(**fields)
    counts = CountRoute(0, len(history.get("uncounted", ())))
    samples = [Sample(0, params, (i + 0.5) / DRAWS, banned, counts) for i in range(DRAWS)]
    logits = (PROBABILITIES.log() + 2).to(device).repeat(DRAWS, 1)
    drawn = sample(logits, samples, **history)
    assert torch.equal(logits[0].cpu(), PROBABILITIES.log() + 2), "the raw logits were changed"
    return drawn.token_id.long().bincount(minlength=5) / DRAWS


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
        ({"temperature": 1e39, "allowed": [2, 4]}, [0, 0, 1, 0, 1]),
        ({"temperature": 10**300, "top_k": 2}, [0, 1, 0, 1, 0]),
        ({"temperature": 1e9, "min_p": 1}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e9, "top_p": 0.5}, [0, 1, 0, 1, 1]),
        ({"temperature": 1e39, "logit_bias": {0: 0.693147e39}}, [2, 1, 1, 1, 1]),
        ({"temperature": Fraction(1, 2), "top_k": 10**30}, [25, 1600, 100, 900, 225]),
        ({"logit_bias": dict.fromkeys(range(5), -1e300)}, [5, 40, 10, 30, 15]),
        ({"logit_bias": {2: -1e39, 4: -1e39}, "allowed": [2, 4]}, [0, 0, 10, 0, 15]),
        ({"logit_bias": {1: -1e300}}, [5, 0, 10, 30, 15]),
        ({"logit_bias": {0: 1e39, 2: 1e39, 3: 1e38}}, [5, 0, 10, 0, 0]),
        ({"logit_bias": {1: 1e300}, "banned": [1]}, [5, 0, 10, 30, 15]),
        ({"repetition_penalty": 1e-300, "prompt": [3, 4]}, [0, 0, 0, 1, 0]),
        ({"repetition_penalty": 1e300, "prompt": [0, 2], "allowed": [0, 2]}, [0, 0, 1, 0, 0]),
    ],
    ids=str,
)
def test_distribution(device, fields, weights):
    expected = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(frequencies(device, **fields), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [1, 101], ids=["float32", "float64"])
def test_penalties(device, temperature):
    logits = PROBABILITIES.log() + 2
    logits[0] *= 2  # negative, and in the prompt only
    logits[1] = logits[1] / 2 - 2 * 0.3 - 0.5  # twice in the output, once as a placeholder
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.3, "presence_penalty": 0.5}
    history = {"prompt": [0, 0], "output": [1], "uncounted": [-2], "previous": [4, 1]}
    actual = frequencies(device, **history, **penalties, temperature=temperature)
    torch.testing.assert_close(actual, (logits / temperature).softmax(0), atol=1 / DRAWS, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_no_combination_of_extremes_draws_a_token_that_is_ruled_out(device):
    extremes = {
        "temperature": [0, 1e-5, 100, 1.7e308],
        "repetition_penalty": [5e-324, 0.01, 1, 1.7e308],
        "logit_bias": [None, {0: 1.7e308, 2: -1.7e308, 4: -1.7e308}, {2: 1.7e308, 4: -100}],
        "top_p": [5e-324, 1],
        "min_p": [0, 1],
    }
    samples = [
        Sample(0, SamplingParams(**dict(zip(extremes, values, strict=True))), uniform)._replace(
            banned_token_ids=[1], counts=CountRoute(0)
        )
        for values in itertools.product(*extremes.values())
        for uniform in (0, 1 - 2**-53)
    ]
    logits = torch.tensor([9, 9, 0, 9, -3], dtype=torch.half, device=device).repeat(len(samples), 1)
    drawn = sample(logits, samples, allowed=[1, 2, 4], prompt=[0, 2, 4])
    assert set(drawn.token_id.tolist()) == {2, 4}
    assert drawn.best_score.isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [0, 1, 1e39])
@pytest.mark.parametrize("banned", [(), [3]])
def test_a_row_that_has_overflowed_is_marked_and_gives_a_valid_input(device, temperature, banned):
    logits = torch.zeros(4, 5, device=device)
    logits[1, 3], logits[2, 3], logits[3] = math.nan, math.inf, -math.inf
    samples = [Sample(0, SamplingParams(temperature=temperature), 0.5, banned)] * 4
    drawn = sample(logits, samples)
    assert drawn.best_score.isfinite().tolist() == [True, False, False, False]
    assert set(drawn.token_id.tolist()) <= set(range(5))
