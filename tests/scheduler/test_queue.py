"""Whose turn it is, and what a step costs when many wait or many adapters are resident."""

import dataclasses
import itertools
import random
import statistics
import time

import pytest

from compiled_lora import SamplingParams
from compiled_lora.adapters.adapter import BASE_MODEL, Adapter, PoolLimits
from compiled_lora.adapters.store.pool_allocator import PoolAllocator
from compiled_lora.scheduler.finish import ABORTED
from compiled_lora.scheduler.sequence import Sequence
from compiled_lora.utils.gc_control import gc_paused
from tests.scheduler.test_scheduler import LIMITS, at_once, make_scheduler, mix_of, run_step

PLACES = 8


def mixes(count, sizes=(1,)):
    sized = zip(range(count), itertools.cycle(sizes))
    return [mix_of(Adapter(index.to_bytes(4), size, 1, None)) for index, size in sized]


def start(size=10**6, max_loras=None):
    """A scheduler with 8 places, and its pool."""
    limits = PoolLimits(size, max_step_tiles=2048, max_request_tiles=8, max_loras=max_loras)
    pool = PoolAllocator(limits, at_once)
    return make_scheduler(dataclasses.replace(LIMITS, max_num_seqs=PLACES, pool=limits), pool), pool


def submit(scheduler, mix, n=1, params=SamplingParams(temperature=0, max_tokens=4), priority=0):  # noqa: B008
    sequences = [Sequence([1], params, mix, max_model_len=40, priority=priority) for _ in range(n)]
    scheduler.add(*sequences)
    return sequences[0]


def admissions(scheduler):
    """Run until all have ended, and list the sequences in the order in which they started."""
    started = {}
    while scheduler.running or len(scheduler.waiting):
        run_step(scheduler)
        started |= dict.fromkeys(scheduler.running)
    return list(started)


def test_mixes_take_turns_and_each_is_served_in_order():
    scheduler, _ = start()
    lanes = [[submit(scheduler, mix) for _ in range(20)] for mix in (BASE_MODEL, *mixes(2))]
    assert admissions(scheduler) == [s for turn in zip(*lanes, strict=True) for s in turn]


@pytest.mark.parametrize("room", [{}, {"max_loras": 2}], ids=str)
@pytest.mark.parametrize("seed", range(5))
def test_the_most_urgent_requests_start_first(room, seed):
    scheduler, _ = start(**room)
    rng, every = random.Random(seed), mixes(40)
    waiting = [
        submit(scheduler, rng.choice(every), priority=rng.randint(-2, 2)) for _ in range(200)
    ]
    for sequence in waiting[::7]:
        scheduler.finish(sequence, ABORTED)
    priorities = [sequence.priority for sequence in admissions(scheduler)]
    assert (len(priorities), priorities) == (171, sorted(priorities))


@pytest.mark.parametrize("room", [{}, {"max_loras": 1}], ids=str)
@pytest.mark.parametrize("is_same_adapter", [False, True])
def test_an_urgent_request_passes_a_flood(room, is_same_adapter):
    scheduler, _ = start(**room)
    loud, other = mixes(2)
    for _ in range(100):
        submit(scheduler, loud)
    run_step(scheduler)
    urgent = submit(scheduler, loud if is_same_adapter else other, priority=-1)
    assert admissions(scheduler).index(urgent) == PLACES


@pytest.mark.parametrize("room", [{}, {"max_loras": 1}, {"size": 1}], ids=str)
@pytest.mark.parametrize("is_base", [False, True])
def test_a_quiet_adapter_does_not_wait_for_a_flood(room, is_base):
    scheduler, _ = start(**room)
    loud, quiet = mixes(2)
    for _ in range(500):
        submit(scheduler, loud)
    run_step(scheduler)
    sequence = submit(scheduler, BASE_MODEL if is_base else quiet)
    has_room = is_base or not room
    assert admissions(scheduler).index(sequence) <= (PLACES + 1 if has_room else 2 * PLACES)


def test_a_request_with_many_answers_lets_its_adapters_next_request_by():
    scheduler, _ = start()
    submit(scheduler, BASE_MODEL, n=500)
    sequence = submit(scheduler, BASE_MODEL)
    assert admissions(scheduler).index(sequence) == PLACES


def test_a_mix_passes_a_turn_for_each_answer_that_has_forked():
    scheduler, _ = start()
    many, single = mixes(2)
    for _ in range(40):
        submit(scheduler, many, n=3)
    for _ in range(120):
        submit(scheduler, single)
    assert 57 <= sum(sequence.mix == single for sequence in admissions(scheduler)[:120]) <= 63


def test_in_a_full_batch_a_requests_answers_wait_to_start_together():
    scheduler, _ = start()
    submit_answers(scheduler, [BASE_MODEL] * PLACES, range(2, 2 + PLACES))
    first = submit(scheduler, BASE_MODEL, n=3)
    while first not in scheduler.running:
        plan = run_step(scheduler)
    assert (len(plan.chunks), len(plan.forks)) == (PLACES - 2, 2)


def test_adapters_that_do_not_all_fit_serve_many_sequences_for_each_load():
    scheduler, pool = start(size=2)
    tenants = mixes(10)
    for mix in tenants * 64:
        submit(scheduler, mix)
    order = admissions(scheduler)
    assert pool.num_loads <= len(order) / PLACES
    assert {sequence.mix for sequence in order[: len(tenants) * 2 * PLACES]} == set(tenants)


def submit_answers(scheduler, tenants, lengths):
    """One request for each mix, whose answer has this many tokens."""
    params = [SamplingParams(temperature=0, max_tokens=length) for length in lengths]
    return [submit(scheduler, mix, params=own) for mix, own in zip(tenants, params, strict=True)]


def test_of_adapters_that_come_together_and_stand_by_the_longest_answer_goes_first():
    scheduler, _ = start(max_loras=2)
    sequences = submit_answers(scheduler, mixes(6), [2, 3, 4, 4, 20, 8])
    assert admissions(scheduler) == [sequences[index] for index in (0, 1, 4, 5, 2, 3)]


def test_a_long_answer_does_not_overtake_an_adapter_that_came_a_step_before():
    scheduler, _ = start(max_loras=1)
    *early, late = mixes(4)
    sequences = submit_answers(scheduler, early, [8, 2, 2])
    run_step(scheduler)
    sequences += submit_answers(scheduler, [late], [20])
    assert admissions(scheduler) == sequences


def test_an_adapter_may_leave_before_its_first_step():
    scheduler, _ = start(max_loras=1)
    first, aborted, last = submit_answers(scheduler, mixes(3), [2, 2, 2])
    scheduler.finish(aborted, ABORTED)
    assert admissions(scheduler) == [first, last]


def cpu_seconds(action):
    """The median of many calls' CPU time, which other processes hardly change."""
    times = []
    with gc_paused():
        for _ in range(30):
            before = time.thread_time()
            for _ in range(8):
                action()
            times.append(time.thread_time() - before)
    return statistics.median(times)


@pytest.mark.parametrize(
    ("num_adapters", "room"), [(1, {}), (2000, {}), (2000, {"max_loras": 2}), (2000, {"size": 2})]
)
def test_a_step_costs_no_more_when_more_wait(num_adapters, room):
    def cost(num_waiting, tenants):
        scheduler, _ = start(**room)
        for mix in itertools.islice(itertools.cycle(tenants), num_waiting):
            submit(scheduler, mix)
        return cpu_seconds(lambda: run_step(scheduler))

    assert cost(30_000, mixes(num_adapters)) < 4 * cost(600, mixes(min(num_adapters, 40)))


@pytest.mark.parametrize("pinned_fraction", [0, 0.5])
def test_a_load_costs_no_more_when_more_adapters_are_resident(pinned_fraction):
    def cost(num_resident):
        tenants, rng = mixes(2 * num_resident, sizes=(1, 2, 1, 8)), random.Random(0)
        pinned = [mix.adapters[0] for mix in tenants[: int(pinned_fraction * num_resident)]]
        pool = PoolAllocator(PoolLimits(3 * num_resident, 8, 8), at_once, pinned)
        pool.place_pinned()

        def use():
            mix = rng.choice(tenants)
            assert pool.acquire(mix)
            pool.take_uploads()
            pool.release(mix)
            assert pool.used <= 3 * num_resident

        for _ in range(4 * num_resident):
            use()
        assert pool.num_evictions
        return cpu_seconds(use)

    assert cost(2000) < 4 * cost(40)


@pytest.mark.parametrize("pin_spacing", [None, 2])
def test_finding_no_room_costs_no_more_when_more_adapters_are_resident(pin_spacing):
    def cost(num_resident):
        tenants = mixes(num_resident)
        pinned = set()
        pool = PoolAllocator(PoolLimits(num_resident, 2048, 8), at_once, pinned)
        for mix in tenants:
            assert pool.acquire(mix)
            pool.take_uploads()
            pool.release(mix)
        pinned.update(mix.adapters[0] for mix in (tenants[::pin_spacing] if pin_spacing else ()))
        pool.place_pinned()
        assert all(map(pool.acquire, tenants[:: num_resident // 40]))
        large = mix_of(Adapter(b"large", num_resident // 8, 1, None))

        def look():
            pool.release(tenants[0])
            assert pool.acquire(tenants[0])
            assert not pool.acquire(large)

        return cpu_seconds(look)

    assert cost(2000) < 3 * cost(200)


def test_each_wait_for_room_counts_once():
    scheduler, _ = start(size=1)
    for mix in mixes(3):
        submit(scheduler, mix, n=2)
    admissions(scheduler)
    assert scheduler.waiting.num_waits_for_room == 2


def test_a_pinned_adapter_is_moved_if_it_alone_is_in_the_way():
    first, middle, large = mixes(3, sizes=(4, 2, 8))
    pinned = set()
    pool = PoolAllocator(PoolLimits(10, 8, 8), at_once, pinned)
    assert pool.acquire(first)
    pinned.update(middle.adapters)
    pool.place_pinned()
    pool.take_uploads()
    assert not pool.acquire(large)
    pool.release(first)
    assert pool.acquire(large)
    placements = [upload.placement for upload in pool.take_uploads()]
    assert placements == [(*middle.adapters, 0), (*large.adapters, 2)]
