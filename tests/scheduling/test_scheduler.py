"""The scheduler against a model device that checks what each plan would read."""

import dataclasses
import random
import zlib
from concurrent.futures import Future

import pytest

from compiled_lora import AdapterError, SamplingParams
from compiled_lora.scheduling.draft_policy import DraftPolicy
from compiled_lora.scheduling.residency import check_fits
from compiled_lora.scheduling.scheduler import Scheduler
from compiled_lora.scheduling.sequence import Sequence
from compiled_lora.scheduling.speculation import Speculation
from compiled_lora.step import Adapter, Draft, Limits, Result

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
    sequence_drafts=3,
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
        for adapter, start, values in plan.uploads:
            assert start + adapter.size <= LIMITS.pool_size
            self.pool[start : start + adapter.size] = values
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


class Proposer:
    """Mostly right for the base model. Checks that its own cache holds what it is told it does."""

    longest = 36

    def __init__(self, rng):
        self.rng, self.slots = rng, {}

    def propose(self, contexts):
        return [self.draft(*context) for context in contexts]

    def draft(self, tokens, pages, cached, wanted):
        text, size = list(tokens), LIMITS.page_size
        assert cached < len(text) <= min(len(pages) * size, self.longest) - wanted
        for _ in range(wanted):
            text.append(next_token(text, []) if self.rng.random() < 0.8 else 4)
        for position in range(len(text) - 1):
            slot = pages[position // size], position % size
            assert position >= cached or self.slots[slot] == text[: position + 1]
            self.slots[slot] = text[: position + 1]
        return Draft(text[len(tokens) :], len(text) - 1)


def shifting_cost(rng):
    """Drafting starts and stops, so steps overlap and do not."""
    return lambda _, drafts, __: 1 + drafts * rng.choice([0, 0, 9])


class Host:
    """Fetches take a few steps, and some fail. Ids are loaded, reloaded, pinned and removed."""

    def __init__(self, rng):
        self.rng, self.pending, self.ids, self.made = rng, [], {}, []
        self.pinned = frozenset()

    def fetch(self, adapter):
        self.pending.append((adapter, Future()))
        future = self.pending[-1][1]
        if self.rng.random() < 0.5:
            self.finish(-1)
        return future

    def finish(self, index):
        adapter, future = self.pending.pop(index)
        if self.rng.random() < 0.03:
            future.set_exception(AdapterError("its files are gone"))
        else:
            future.set_result([adapter.key] * adapter.size)

    def load(self, lora_id):
        size, tiles = self.rng.randint(15, 45), self.rng.randint(1, 3)
        self.made.append(Adapter(self.rng.randbytes(4), size, tiles, None))
        self.ids[lora_id] = self.made[-1]

    def tick(self, residency, mixes, is_busy):
        if self.pending and self.rng.random() < 0.7:
            self.finish(self.rng.randrange(len(self.pending)))
        action, lora_id = self.rng.random() if is_busy else 1, self.rng.randrange(6)
        if action < 0.05:
            self.load(lora_id)
        elif action < 0.07:
            self.ids.pop(lora_id, None)
        elif action < 0.08 and lora_id in self.ids:
            wanted = self.pinned | {self.ids[lora_id]}
            if all(fits(mix, wanted) for mix in [((self.ids[lora_id], 1),), *mixes]):
                self.pinned = wanted
        self.pinned &= {*self.ids.values()}
        residency.pin(self.pinned)
        for adapter in {*self.made} - {*self.ids.values(), *(a for mix in mixes for a, _ in mix)}:
            residency.drop(adapter)


def fits(mix, pinned):
    try:
        check_fits(mix, "", LIMITS, pinned)
    except AdapterError:
        return False
    return True


def at_once(adapter):
    future = Future()
    future.set_result(None)
    return future


def random_sequence(rng, adapters):
    count = min(rng.choice([0, 1, 1, 2]), len(adapters))
    mix = tuple((a, rng.choice([1.0, 0.5])) for a in rng.sample(adapters, count))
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
    if sequence.finish_reason not in ("abort", "error"):
        assert len(tokens) == sequence.max_length or tokens[-1] == 0
        if sequence.params.prompt_logprobs is not None:
            assert sequence.prompt_logprobs == tokens[1 : sequence.prompt_length]


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_is_answered_and_leaves_everything_free(seed):
    rng, device = random.Random(seed), Device()
    host = Host(rng)
    for lora_id in range(6):
        host.load(lora_id)
    policy = DraftPolicy(3, shifting_cost(rng) if seed % 3 else None)
    speculation = Speculation(Proposer(rng), policy, LIMITS) if seed >= 20 else None
    scheduler = Scheduler(LIMITS, host.fetch, speculation, prefix_caching=seed % 4 > 0)
    sequences, previous = [], None
    for step in range(5000):
        if step < 400 and rng.random() < 0.3:
            sequence = random_sequence(rng, list(host.ids.values()))
            if fits(sequence.mix, host.pinned):
                sequences.append(sequence)
                scheduler.add(sequence)
        unfinished = [sequence for sequence in sequences if sequence.finish_reason is None]
        host.tick(scheduler.residency, [sequence.mix for sequence in unfinished], step < 400)
        if unfinished and rng.random() < 0.03:
            scheduler.finish(rng.choice(unfinished), "abort")
        if step >= 400 and not unfinished:
            break
        if scheduler.needs_result():
            previous = scheduler.commit(previous)
        plan = scheduler.schedule()
        scheduler.end_failed()
        result = plan and device.run(plan)
        if previous:
            scheduler.commit(previous)
        previous = result
    assert not unfinished
    for sequence in sequences:
        assert_answered(sequence)
    assert scheduler.preemptions > 0
    assert any(sequence.acceptance.num_accepted_tokens for sequence in sequences) == (seed >= 20)
    assert any(sequence.reused for sequence in sequences) == (seed % 4 > 0)
    assert scheduler.pages.available == LIMITS.pages
    host.ids.clear()
    host.tick(scheduler.residency, [], is_busy=False)
    assert scheduler.residency.used == 0
    assert scheduler.residency.acquire(((Adapter(b"whole", LIMITS.pool_size, 7, None), 1.0),))


def test_rows_are_ordered_by_adapter():
    scheduler = Scheduler(LIMITS, at_once)
    for index in (0, 1, 0, 1):
        scheduler.add(Sequence([index], SamplingParams(), ((ADAPTERS[index], 1.0),), max_length=9))
    assert [span.tiles for span in scheduler.schedule().spans] == [(0, 2), (0, 2), (2, 3), (2, 3)]


def test_rare_adapters_are_spread_between_popular_ones():
    room = {"step_tokens": 64, "step_sequences": 64, "pages": 64, "step_tiles": 64}
    scheduler = Scheduler(dataclasses.replace(LIMITS, step_adapters=None, **room), at_once)
    for index, requests in enumerate([12] * 4 + [1] * 16):
        mix = ((Adapter(bytes([index]), 1, 1, None), 1.0),)
        for _ in range(requests):
            scheduler.add(Sequence([index], SamplingParams(), mix, max_length=9))
    tiles = [span.tiles for span in scheduler.schedule().spans]
    assert max(len(set(tiles[first : first + 16])) for first in range(0, 64, 16)) <= 6


def run_step(scheduler):
    plan = scheduler.schedule()
    if plan:
        scheduler.commit(Result([1] * len(plan.samples)))
    return plan


def add(scheduler, adapter, tokens):
    params = SamplingParams(max_tokens=tokens)
    sequence = Sequence([1], params, ((adapter, 1.0),), max_length=40)
    scheduler.add(sequence)
    return sequence


def test_requests_for_a_held_adapter_overtake_but_cannot_starve_another():
    scheduler = Scheduler(dataclasses.replace(LIMITS, step_adapters=1), at_once)
    _, blocked, _ = (add(scheduler, ADAPTERS[index], 5) for index in (0, 1, 0))
    assert len(run_step(scheduler).spans) == 2
    for _ in range(12):
        add(scheduler, ADAPTERS[0], 5)
        run_step(scheduler)
    assert blocked.finish_reason == "length"


def test_an_upload_runs_beside_a_step_that_does_not_need_it():
    scheduler = Scheduler(LIMITS, at_once)
    add(scheduler, ADAPTERS[0], 9)
    plans = [run_step(scheduler)]
    add(scheduler, ADAPTERS[1], 9)
    plans += [run_step(scheduler), run_step(scheduler)]
    assert [(len(plan.uploads), len(plan.adapters)) for plan in plans] == [(1, 1), (1, 1), (0, 2)]


@pytest.mark.parametrize(
    ("waiting", "rows"),
    [(2, [160, 128, 128, 128, 128, 128, 127 + 12]), (1, [127 + 50, *[128] * 6])],
)
def test_a_full_batch_puts_off_the_end_of_a_prompt_while_others_wait(waiting, rows):
    room = {
        "step_tokens": 256,
        "step_sequences": 128,
        "pages": 9999,
        "padded_sizes": (128, 160, 256),
    }
    scheduler = Scheduler(dataclasses.replace(LIMITS, **room), at_once)
    for lengths in ([1] * 127, [50] * waiting):
        for length in lengths:
            scheduler.add(Sequence([7] * length, SamplingParams(), max_length=99))
        plans = [run_step(scheduler) for _ in range(7 if length > 1 else 1)]
    assert [sum(len(span.tokens) for span in plan.spans) for plan in plans] == rows
