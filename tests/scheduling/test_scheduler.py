"""The scheduler against a model device that checks what each plan would read."""

import random
import zlib

import pytest

from compiled_lora import SamplingParams
from compiled_lora.scheduling.scheduler import Scheduler
from compiled_lora.scheduling.sequence import Sequence
from compiled_lora.step import Adapter, Limits, Result

LIMITS = Limits(
    step_tokens=24,
    step_sequences=6,
    step_tiles=7,
    step_adapters=3,
    sequence_tokens=40,
    sequence_tiles=7,
    page_size=4,
    pages=16,
    pool_size=100,
)
ADAPTERS = [Adapter(bytes([i]), 20 + 6 * i, 1 + i % 3, None) for i in range(6)]


def next_token(context, keys):
    return zlib.crc32(repr((list(context), keys)).encode()) % 5


class Device:
    """Its KV cache holds tokens, and its answer is a hash of all that a request can see."""

    def __init__(self):
        self.slots, self.pool, self.sampled = {}, [None] * LIMITS.pool_size, []

    def run(self, plan):
        assert sum(len(span.tokens) for span in plan.spans) <= LIMITS.step_tokens
        assert len(plan.spans) <= LIMITS.step_sequences
        assert len({adapter for adapter, _ in plan.adapters}) <= LIMITS.step_adapters
        for adapter, start in plan.uploads:
            assert start + adapter.size <= LIMITS.pool_size
            self.pool[start : start + adapter.size] = [adapter.key] * adapter.size
        tiles = []
        for (adapter, start), scale in zip(plan.adapters, plan.scales, strict=True):
            assert set(self.pool[start : start + adapter.size]) == {adapter.key}
            tiles += [(adapter.key, scale)] * adapter.tiles
        assert len(tiles) <= LIMITS.step_tiles

        def slot(span, position):
            return span.pages[position // LIMITS.page_size], position % LIMITS.page_size

        rows = []
        for span in plan.spans:
            keys = tiles[slice(*span.tiles)]
            for position, token in enumerate(span.tokens, span.position):
                self.slots[slot(span, position)] = (
                    self.sampled[~token] if token < 0 else token,
                    keys,
                )
                rows.append((span, position, keys))
        tokens = []
        for span, position, keys in (rows[sample.row] for sample in plan.samples):
            context = [self.slots[slot(span, p)] for p in range(position + 1)]
            assert all(written_with == keys for _, written_with in context)
            tokens.append(next_token([token for token, _ in context], keys))
        self.sampled[: len(tokens)] = tokens
        return Result(tokens, scores=[list(score.targets) for score in plan.scores])


def random_sequence(rng):
    mix = tuple((a, rng.choice([1.0, 0.5])) for a in rng.sample(ADAPTERS, rng.choice([0, 1, 1, 2])))
    prompt = [1] * rng.randrange(20) + [rng.randrange(5) for _ in range(rng.randint(1, 10))]
    params = SamplingParams(
        max_tokens=rng.randint(1, 20),
        ignore_eos=rng.random() < 0.7,
        prompt_logprobs=rng.choice([None, None, 0]),
    )
    return Sequence(prompt, params, mix, max_length=LIMITS.sequence_tokens, eos_tokens={0})


def assert_answered(sequence):
    keys = [(a.key, scale) for a, scale in sequence.mix for _ in range(a.tiles)]
    tokens = list(sequence.tokens[: sequence.known])
    for position in range(sequence.prompt_length, len(tokens)):
        assert tokens[position] == next_token(tokens[:position], keys)
    if sequence.finish_reason != "abort":
        assert len(tokens) == sequence.max_length or tokens[-1] == 0
        if sequence.params.prompt_logprobs is not None:
            assert sequence.prompt_logprobs == tokens[1 : sequence.prompt_length]


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_is_answered_and_leaves_everything_free(seed):
    rng, device = random.Random(seed), Device()
    scheduler = Scheduler(LIMITS, prefix_caching=seed % 4 > 0)
    sequences, previous = [], None
    for step in range(5000):
        if step < 400 and rng.random() < 0.3:
            sequences.append(random_sequence(rng))
            scheduler.add(sequences[-1])
        unfinished = [sequence for sequence in sequences if sequence.finish_reason is None]
        if unfinished and rng.random() < 0.03:
            scheduler.finish(rng.choice(unfinished), "abort")
        if step >= 400 and not unfinished:
            break
        plan = scheduler.schedule()
        result = plan and device.run(plan)
        if previous:
            scheduler.commit(previous)
        previous = result
    assert not unfinished
    for sequence in sequences:
        assert_answered(sequence)
    assert scheduler.preemptions > 0
    assert any(sequence.reused for sequence in sequences) == (seed % 4 > 0)
    assert scheduler.pages.available == LIMITS.pages
    assert scheduler.residency.acquire(((Adapter(b"whole", LIMITS.pool_size, 7, None), 1.0),))


def test_rows_are_ordered_by_adapter():
    scheduler = Scheduler(LIMITS)
    for index in (0, 1, 0, 1):
        scheduler.add(Sequence([index], SamplingParams(), ((ADAPTERS[index], 1.0),), max_length=9))
    assert [span.tiles for span in scheduler.schedule().spans] == [(0, 1), (0, 1), (1, 3), (1, 3)]
