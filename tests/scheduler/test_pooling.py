"""Pooled prompts among others, against the model device: each wanted position counts once."""

import dataclasses
import random

import numpy as np
import pytest

from compiled_lora.adapters.adapter import BASE_MODEL
from compiled_lora.api.pooling_params import PoolingParams
from compiled_lora.scheduler.finish import Finish
from compiled_lora.scheduler.pooling import PoolingSequence
from tests.scheduler.test_scheduler import (
    LAYERS,
    LIMITS,
    Device,
    assert_answered,
    make_scheduler,
    random_answers,
)

POSITIONS = np.eye(LIMITS.max_model_len)
"""A row's hidden state shows its position."""


def run(device, plan):
    rows = [(c, c.first_position + i) for c in plan.chunks for i in range(len(c.token_ids))]
    for own_rows, sample_index, _ in plan.poolings:
        if sample_index is None:
            assert all(rows[row][0].is_summed for row in own_rows)
        else:
            assert list(own_rows) == [plan.samples[sample_index].row]
    pooled = [sum(POSITIONS[rows[row][1]] for row in each.rows) for each in plan.poolings]
    return dataclasses.replace(device.run(plan), pooled=pooled)


@pytest.mark.parametrize("seed", range(12))
def test_through_prefix_hits_preemptions_failures_and_emptied_caches(seed):
    limits = list(LAYERS.values())[seed % 4]
    rng, device = random.Random(seed), Device(limits)
    scheduler = make_scheduler(limits, prefix_caching=seed < 8)
    answers, pooled, previous = [], [], None
    for step in range(5000):
        if step < 300 and rng.random() < 0.1:
            answers += (new := random_answers(rng, [], answers))
            scheduler.add(*new)
        if step < 300 and rng.random() < 0.3:
            prompt = [1] * rng.randrange(30) + [rng.randrange(5) for _ in range(rng.randint(1, 11))]
            params = PoolingParams("embed", rng.choice(["last", "mean"]))
            pooled.append(PoolingSequence(prompt, params, BASE_MODEL))
            scheduler.add(pooled[-1])
        if step >= 300 and all(sequence.finish for sequence in (*answers, *pooled)):
            break
        empties_cache = rng.random() < 0.03
        if previous and (empties_cache or scheduler.needs_result()):
            previous = scheduler.update(previous, id)
        if empties_cache:
            scheduler.clear_kv_cache()
        plan = scheduler.schedule()
        if plan and rng.random() < 0.02:
            assert scheduler.recover(Finish("error"))
            previous = None
            continue
        result = plan and run(device, plan)
        if previous:
            scheduler.update(previous, id)
        previous = result
    for sequence in answers:
        assert_answered(sequence)
    ended_well = [sequence for sequence in pooled if sequence.finish.reason != "error"]
    assert len(ended_well) > 0.9 * len(pooled)
    for sequence in ended_well:
        own = POSITIONS[: sequence.num_prompt_tokens]
        expected = own.mean(0) if sequence.pooling.pooling == "mean" else own[-1]
        assert sequence.result == pytest.approx(expected)
    assert scheduler.num_preemptions > 0
    assert scheduler.kv_cache.usage == 0
