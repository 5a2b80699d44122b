"""The scheduler against a model device that checks what each plan would read."""

import dataclasses
import itertools
import random
import zlib
from concurrent.futures import Future

import pytest

from compiled_lora import AdapterError, SamplingParams
from compiled_lora.adapters.adapter import Adapter, Mix, PoolLimits, ScaledAdapter
from compiled_lora.adapters.mixing import check_fits
from compiled_lora.adapters.store.pool_allocator import PoolAllocator
from compiled_lora.kv_cache.manager import KVCacheManager
from compiled_lora.scheduler.finish import Finish
from compiled_lora.scheduler.limits import Limits
from compiled_lora.scheduler.plan import StepResult, TokenLogprobs
from compiled_lora.scheduler.scheduler import Scheduler
from compiled_lora.scheduler.sequence import Sequence
from compiled_lora.speculation.policy import DraftPolicy
from compiled_lora.speculation.proposer import Draft
from compiled_lora.speculation.speculator import Speculator

POOL = PoolLimits(size=100, max_step_tiles=7, max_request_tiles=7, max_loras=3)
LIMITS = Limits(
    max_num_batched_tokens=24,
    max_num_seqs=6,
    max_model_len=40,
    page_size=4,
    num_pages=16,
    pool=POOL,
    num_speculative_tokens=3,
    num_count_slots=6,
)
LAYERS = {
    "full": LIMITS,
    "windows": dataclasses.replace(LIMITS, windows=(0, 6, 6, 2), num_pages=38),
    "recurrent": dataclasses.replace(LIMITS, num_pages=12, num_state_slots=14),
    "both, with few slots": dataclasses.replace(
        LIMITS, windows=(0, 5), num_pages=26, num_state_slots=7
    ),
}
ADAPTERS = [Adapter(bytes([i]), 20 + 6 * i, 1 + i % 3, None) for i in range(6)]


def mix_of(*adapters):
    return Mix(ScaledAdapter(adapter, 1.0) for adapter in adapters)


def next_token(context, keys):
    return zlib.crc32(repr((list(context), keys)).encode()) % 5


def scored(token):
    return TokenLogprobs(-1.0, 1, [token], [-1.0])


class Device:
    """Its KV cache holds tokens, and its answer is a hash of all that a request can see."""

    def __init__(self, limits):
        self.limits, self.num_forks = limits, 0
        self.slots, self.states, self.pool, self.sampled = {}, {}, [None] * POOL.size, []
        self.counts = {}

    def run(self, plan):
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= LIMITS.max_num_batched_tokens
        assert len(plan.chunks) + len(plan.forks) <= LIMITS.max_num_seqs
        self.num_forks += len(plan.forks)
        assert len({placement.adapter for placement, _ in plan.adapters}) <= POOL.max_loras
        for (adapter, start), values in plan.uploads:
            assert start + adapter.size <= POOL.size
            self.pool[start : start + adapter.size] = values
        tiles = []
        for (adapter, start), scale in plan.adapters:
            assert set(self.pool[start : start + adapter.size]) == {adapter.content_hash}
            tiles += [(adapter.content_hash, scale)] * adapter.num_tiles
        assert len(tiles) <= POOL.max_step_tiles

        windows = self.limits.windows

        def slot(chunk, position, group=0):
            index, offset = divmod(position, LIMITS.page_size)
            return chunk.pages[index * len(windows) + group], offset

        rows = []
        for chunk in plan.chunks:
            keys = [tiles[index] for index in chunk.tile_span]
            for position, token in enumerate(chunk.token_ids, chunk.first_position):
                entry = (self.sampled[~token] if token < 0 else token, keys)
                for group in range(len(windows)):
                    self.slots[slot(chunk, position, group)] = (group, entry)
                rows.append((chunk, position, keys))
        for chunk in plan.chunks:
            end = chunk.first_position + len(chunk.token_ids)
            context = [self.slots[slot(chunk, p)][1] for p in range(end)]
            for group, window in enumerate(windows):
                seen = range(max(chunk.first_position - window + 1, 0) if window else 0, end)
                assert all(self.slots[slot(chunk, p, group)] == (group, context[p]) for p in seen)
            if self.limits.num_state_slots:
                self.carry_state(chunk, context, [c for c in plan.chunks if c is not chunk])
        for fork in plan.forks:
            for (source, destination), offset in itertools.product(
                fork.pages, range(LIMITS.page_size)
            ):
                self.slots[destination, offset] = self.slots.get((source, offset))
            self.states |= {to: self.states[source] for source, to in fork.states}
        tokens = []
        for chunk, position, keys in (rows[sample.row] for sample in plan.samples):
            context = [self.slots[slot(chunk, p)][1] for p in range(position + 1)]
            assert all(written_with == keys for _, written_with in context)
            tokens.append(next_token([token for token, _ in context], keys))
        self.check_counts(plan, rows, slot)
        self.sampled[: len(tokens)] = tokens
        scores = [[scored(token) for token in s.next_token_ids] for s in plan.prompt_scores]
        return StepResult(tokens, prompt_logprobs=scores)

    def check_counts(self, plan, rows, slot):
        """A slot of counts is the tokens that it has taken in."""
        for update in plan.count_updates:
            start = list(update.prompt_token_ids) or self.counts[update.slot]
            self.counts[update.slot] = start + list(update.output_token_ids)
        for sample in plan.samples:
            own, num_uncounted, is_saved = sample.counts
            assert (own >= 0) == sample.params.has_penalties
            if own >= 0:
                chunk, position, _ = rows[sample.row]
                context = [self.slots[slot(chunk, p)][1][0] for p in range(position + 1)]
                assert self.counts[own] == context[: len(context) - num_uncounted]
                assert num_uncounted <= position + 1 - chunk.first_position
                if is_saved:
                    self.counts[own] = context

    def carry_state(self, chunk, context, others):
        """A state is the tokens that it has taken in."""
        source, saves = chunk.states
        assert (self.states[source] if source else []) == context[: chunk.first_position]
        touched = {
            slot for c in others for slot in (c.states.source_slot, *c.states.saves.values())
        }
        assert touched.isdisjoint(saves.values())
        self.states |= {slot: context[:position] for position, slot in saves.items()}


class Proposer:
    """Mostly right for the base model. Checks that its own cache holds what it is told it does."""

    max_model_len = 36

    def __init__(self, rng, has_state):
        self.rng, self.has_state, self.slots, self.states = rng, has_state, {}, {}

    def propose(self, contexts):
        return [self.draft(*context) for context in contexts]

    def draft(self, tokens, pages, cached, wanted, kept_slot, scratch_slot):
        text, size = list(tokens), LIMITS.page_size
        assert cached < len(text) <= min(len(pages) * size, self.max_model_len) - wanted
        for _ in range(wanted):
            text.append(next_token(text, []) if self.rng.random() < 0.8 else 4)
        for position in range(len(text) - 1):
            slot = pages[position // size], position % size
            assert position >= cached or self.slots[slot] == text[: position + 1]
            self.slots[slot] = text[: position + 1]
        if not self.has_state:
            return Draft(text[len(tokens) :], len(text) - 1)
        assert not cached or self.states[kept_slot] == text[:cached]
        self.states |= {kept_slot: list(tokens), scratch_slot: None}
        return Draft(text[len(tokens) :], len(tokens))


def shifting_cost(rng):
    """Drafting starts and stops, so steps overlap and do not."""
    return lambda _, drafts, __: 1 + drafts * rng.choice([0, 0, 9])


class SeededAdapter(Adapter):
    """A set of these has the same order in every run, so a seed repeats its traffic."""

    def __hash__(self):
        return int.from_bytes(self.content_hash, "big")


class Host:
    """Fetches take a few steps, and some fail. Ids are loaded, reloaded, pinned and removed."""

    def __init__(self, rng):
        self.rng, self.pending, self.ids, self.made = rng, [], {}, []
        self.pinned = set()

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
            future.set_result([adapter.content_hash] * adapter.size)

    def load(self, lora_id):
        size, tiles = self.rng.randint(15, 45), self.rng.randint(1, 3)
        self.made.append(SeededAdapter(self.rng.randbytes(4), size, tiles, None))
        self.ids[lora_id] = self.made[-1]

    def tick(self, pool, mixes, is_busy):
        if self.pending and self.rng.random() < 0.7:
            self.finish(self.rng.randrange(len(self.pending)))
        action, lora_id = self.rng.random() if is_busy else 1, self.rng.randrange(6)
        if action < 0.05:
            self.load(lora_id)
        elif action < 0.07:
            self.ids.pop(lora_id, None)
        elif action < 0.08 and lora_id in self.ids:
            wanted = self.pinned | {self.ids[lora_id]}
            if all(fits(mix, wanted) for mix in [mix_of(self.ids[lora_id]), *mixes]):
                self.pinned |= wanted
        self.pinned &= {*self.ids.values()}
        pool.place_pinned()
        for adapter in {*self.made} - {*self.ids.values(), *(a for mix in mixes for a, _ in mix)}:
            pool.drop(adapter)


def fits(mix, pinned):
    try:
        check_fits(mix.adapters, "", POOL, sum(a.size for a in pinned - {*mix.adapters}))
    except AdapterError:
        return False
    return True


def at_once(adapter):
    future = Future()
    future.set_result(None)
    return future


def make_scheduler(limits, pool=None, speculator=None, prefix_caching=True):
    kv_cache = KVCacheManager(
        limits.num_pages,
        limits.paging,
        limits.num_state_slots,
        enable_prefix_caching=prefix_caching,
    )
    return Scheduler(limits, kv_cache, pool or PoolAllocator(limits.pool, at_once), speculator)


def random_answers(rng, adapters, earlier):
    count = min(rng.choice([0, 1, 1, 2]), len(adapters))
    mix = Mix(ScaledAdapter(a, rng.choice([1.0, 0.5])) for a in rng.sample(adapters, count))
    prompt = [1] * rng.randrange(20) + [rng.randrange(5) for _ in range(rng.randint(1, 10))]
    if earlier and {*earlier[-1].mix.adapters} <= {*adapters} and rng.random() < 0.4:
        # The same prompt or the next turn, which the prefix cache may serve.
        last = earlier[-1]
        length = rng.randint(last.num_prompt_tokens, last.num_known_tokens)
        mix, prompt = last.mix, list(last.token_ids[: min(length, 29)])
    params = SamplingParams(
        max_tokens=rng.randint(1, 20),
        ignore_eos=rng.random() < 0.7,
        presence_penalty=rng.choice([0, 1]),
    )
    first = dataclasses.replace(params, prompt_logprobs=rng.choice([None, None, 0]))
    return [
        Sequence(prompt, own, mix, max_model_len=LIMITS.max_model_len, eos_token_ids={0})
        for own in [first, *[params] * rng.choice([0, 0, 0, 0, 1, 2, 7])]
    ]


def assert_answered(sequence):
    keys = [(a.content_hash, scale) for a, scale in sequence.mix for _ in range(a.num_tiles)]
    tokens = list(sequence.token_ids[: sequence.num_known_tokens])
    for position in range(sequence.num_prompt_tokens, len(tokens)):
        assert tokens[position] == next_token(tokens[:position], keys)
    if sequence.finish.reason not in ("abort", "error"):
        assert len(tokens) == sequence.max_length or tokens[-1] == 0
        if sequence.params.prompt_logprobs is not None:
            assert sequence.prompt_logprobs == [
                *map(scored, tokens[1 : sequence.num_prompt_tokens])
            ]


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_is_answered_and_leaves_everything_free(seed):
    limits = list(LAYERS.values())[seed // 5 % 4]
    rng, device = random.Random(seed), Device(limits)
    host = Host(rng)
    for lora_id in range(6):
        host.load(lora_id)
    policy = DraftPolicy(3, shifting_cost(rng) if seed % 3 else None)
    proposer = Proposer(rng, has_state=limits.num_state_slots > 0 and seed % 5 < 3)
    speculation = Speculator(proposer, policy, limits) if seed >= 20 else None
    pool = PoolAllocator(POOL, host.fetch, host.pinned)
    scheduler = make_scheduler(limits, pool, speculation, prefix_caching=seed % 4 > 0)
    sequences, previous = [], None
    for step in range(5000):
        if step < 400 and rng.random() < 0.2:
            answers = random_answers(rng, list(host.ids.values()), sequences)
            if fits(answers[0].mix, host.pinned):
                sequences += answers
                scheduler.add(*answers)
        unfinished = [sequence for sequence in sequences if sequence.finish is None]
        host.tick(pool, [sequence.mix for sequence in unfinished], step < 400)
        if unfinished and rng.random() < 0.03:
            scheduler.finish(rng.choice(unfinished), Finish("abort"))
        if step >= 400 and not unfinished:
            break
        if scheduler.needs_result():
            previous = scheduler.update(previous, id)
        plan = scheduler.schedule()
        if plan and seed % 2 and rng.random() < 0.02:  # it fails before it has written anything
            assert scheduler.recover(Finish("error"))
            previous = None
            continue
        result = plan and device.run(plan)
        if previous:
            scheduler.update(previous, id)
        previous = result
    assert not unfinished
    for sequence in sequences:
        assert_answered(sequence)
    assert scheduler.num_preemptions > 0
    assert device.num_forks > 0
    assert any(sequence.acceptance.num_accepted_tokens for sequence in sequences) == (seed >= 20)
    cached = [s for s in sequences if 0 < (s.num_cached_tokens or 0) < s.num_prompt_tokens]
    assert bool(cached) == (seed % 4 > 0)
    assert scheduler.kv_cache.usage == 0
    host.ids.clear()
    host.tick(pool, [], is_busy=False)
    assert pool.used == 0
    assert pool.acquire(mix_of(Adapter(b"whole", POOL.size, 7, None)))


def test_rows_are_ordered_by_adapter():
    scheduler = make_scheduler(LIMITS)
    for index in (0, 1, 0, 1):
        scheduler.add(Sequence([index], SamplingParams(), mix_of(ADAPTERS[index]), max_model_len=9))
    assert [chunk.tile_span for chunk in scheduler.schedule().chunks] == [range(2)] * 2 + [
        range(2, 3)
    ] * 2


def test_rare_adapters_are_spread_between_popular_ones():
    room = {"max_num_batched_tokens": 64, "max_num_seqs": 64, "num_pages": 64}
    pool = dataclasses.replace(POOL, max_step_tiles=64, max_loras=None)
    scheduler = make_scheduler(dataclasses.replace(LIMITS, pool=pool, **room))
    for index, requests in enumerate([12] * 4 + [1] * 16):
        mix = mix_of(Adapter(bytes([index]), 1, 1, None))
        for _ in range(requests):
            scheduler.add(Sequence([index], SamplingParams(), mix, max_model_len=9))
    tiles = [chunk.tile_span for chunk in scheduler.schedule().chunks]
    assert max(len(set(tiles[first : first + 16])) for first in range(0, 64, 16)) <= 6


def run_step(scheduler):
    plan = scheduler.schedule()
    if plan:
        scheduler.update(StepResult([1] * len(plan.samples)), id)
    return plan


def add(scheduler, adapter, tokens):
    params = SamplingParams(max_tokens=tokens)
    sequence = Sequence([1], params, mix_of(adapter), max_model_len=40)
    scheduler.add(sequence)
    return sequence


def test_requests_for_a_held_adapter_overtake_but_cannot_starve_another():
    pool = dataclasses.replace(POOL, max_loras=1)
    scheduler = make_scheduler(dataclasses.replace(LIMITS, pool=pool))
    _, blocked, _ = (add(scheduler, ADAPTERS[index], 5) for index in (0, 1, 0))
    assert len(run_step(scheduler).chunks) == 2
    for _ in range(12):
        add(scheduler, ADAPTERS[0], 5)
        run_step(scheduler)
    assert blocked.finish.reason == "length"


def test_an_upload_runs_beside_a_step_that_does_not_need_it():
    scheduler = make_scheduler(LIMITS)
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
        "max_num_batched_tokens": 256,
        "max_num_seqs": 128,
        "num_pages": 9999,
        "padded_sizes": (128, 160, 256),
    }
    scheduler = make_scheduler(dataclasses.replace(LIMITS, **room))
    for lengths in ([1] * 127, [50] * waiting):
        for length in lengths:
            scheduler.add(Sequence([7] * length, SamplingParams(), max_model_len=99))
        plans = [run_step(scheduler) for _ in range(7 if length > 1 else 1)]
    assert [sum(len(chunk.token_ids) for chunk in plan.chunks) for plan in plans] == rows
