"""`rank_pattern` and `alpha_pattern`, against PEFT's own matching."""

import random
import time

import pytest
from peft.utils.other import get_pattern_key

from compiled_lora.adapters.peft.patterns import Overrides


@pytest.mark.parametrize("seed", range(5))
def test_the_first_match_is_pefts(seed):
    rng = random.Random(seed)

    def name(parts):
        return ".".join(rng.choices(parts, k=rng.randint(1, 4)))

    numbers = {name(["1", "101", "a", "a_1", "1+", "^a"]): rng.random() for _ in range(40)}
    overrides = Overrides("rank_pattern", numbers)
    for module in (name(["1", "11", "101", "a", "a_1", "b"]) for _ in range(300)):
        assert overrides.get([module], -1) == numbers.get(get_pattern_key(numbers, module), -1)


@pytest.mark.usefixtures("frozen_heap")
def test_a_pattern_for_each_module_costs_linear_time():
    def seconds(num_layers):
        layers = (f"model.layers.{layer}.mlp" for layer in range(num_layers))
        names = [f"{mlp}.experts.{expert}.up_proj" for mlp in layers for expert in range(128)]
        start = time.thread_time()
        overrides = Overrides("rank_pattern", {name: rank for rank, name in enumerate(names)})
        assert [overrides.get([name], -1) for name in names] == list(range(len(names)))
        return time.thread_time() - start

    assert seconds(100) < 20 * 4 * seconds(5)
