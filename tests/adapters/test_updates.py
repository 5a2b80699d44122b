"""The life of an adapter that has no files: its updates, and its place in the tiers."""

import asyncio
import copy
import gc
import os
import tracemalloc
from unittest.mock import Mock

import psutil
import pytest
import torch

from compiled_lora import AdapterError, AsyncLLM, LoRARequest, SamplingParams
from compiled_lora.adapters.store import host_cache
from tests.conftest import CPU, LONG_LIVED
from tests.devices import DEVICES
from tests.models import generate, make_peft_model, ours, perturb, random_prompt, scored

ONE_IN_THE_POOL = {"max_loras": 1, "max_lora_rank": 8}


def trainer(llama, seed=0, device="cpu", **settings):
    return make_peft_model(
        llama.model, seed, device=device, target_modules="all-linear", **settings
    )


def update(llm, live, lora_id=1):
    """Load a model's adapter, and return a request that names it without reading it again."""
    request = LoRARequest.from_peft(f"policy {lora_id}", lora_id, live, load_inplace=True)
    llm.llm_engine.add_lora(request)
    return LoRARequest(request.lora_name, lora_id, request.lora_path)


def assert_matches(llama, output, live):
    expected = llama.oracle.for_output(output, copy.deepcopy(live).cpu())
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


def assert_serves(llama, llm, request, live):
    assert_matches(llama, *generate(llm, [request], [20]), live)


@pytest.mark.parametrize("device", DEVICES)
def test_a_request_in_flight_ends_on_the_old_weights(llama, engine_on, device):
    llm = engine_on(device)
    engine = llm.llm_engine
    live = trainer(llama, device=device)
    old = copy.deepcopy(live)
    engine.add_request("old", random_prompt(150), scored(12), lora_request=update(llm, live))
    for _ in range(5):
        engine.step()
    new = update(llm, perturb(live))
    engine.add_request("new", random_prompt(150), scored(12), lora_request=new)
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    assert_matches(llama, outputs["old"], old)
    assert_matches(llama, outputs["new"], live)


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_same_weights_reuse_a_prefix(llama, engine_on, device):
    llm = engine_on(device)
    live = trainer(llama, device=device)
    params = scored()
    params.prompt_logprobs = None

    def num_cached():
        request = LoRARequest.from_peft("a", 1, live, load_inplace=True)
        (output,) = generate(llm, [request], [150], params)
        assert_matches(llama, output, live)
        return output.num_cached_tokens

    assert [num_cached(), num_cached()] == [0, 128]
    *_, last = (each for each in live.parameters() if each.requires_grad)
    last.data[-1, -1] += 1
    assert num_cached() == 0


@pytest.mark.parametrize("device", DEVICES)
def test_files_give_way_and_tensors_are_never_lost(llama, engine_on, device):
    lives = [trainer(llama, seed, device) for seed in range(4)]
    with engine_on(device) as llm:
        update(llm, lives[0])
        size = llm.llm_engine.core.stats().lora_host_bytes
    tiers = {"lora_host_memory_bytes": size, "lora_disk_bytes": 2 * size}
    llm = engine_on(device, **tiers, **ONE_IN_THE_POOL)
    from_files = llama.loras[0]
    llm.llm_engine.add_lora(from_files)
    requests = [update(llm, live, 11 + index) for index, live in enumerate(lives[:3])]
    with pytest.raises(AdapterError, match="neither host memory nor the disk has room"):
        update(llm, lives[3], 14)
    assert llm.llm_engine.list_loras() == {1, 11, 12, 13}
    for request, live in [*zip(requests, lives, strict=False)] * 2:
        llama.oracle.assert_matches(*generate(llm, [from_files], [20]))
        assert_serves(llama, llm, request, live)
    cache = llm.llm_engine.core.adapters.host_cache
    assert (cache.memory_bytes, cache.disk.used) == (size, 2 * size)


def test_an_update_takes_the_room_of_weights_that_no_request_uses(llama, eager):
    llm = eager(max_cpu_loras=1, lora_disk_bytes=0)
    live = trainer(llama)
    update(llm, live)
    request = update(llm, perturb(live))
    llm.llm_engine.add_request("running", random_prompt(9), scored(), lora_request=request)
    with pytest.raises(AdapterError, match="has room"):
        update(llm, trainer(llama, seed=1))
    llm.llm_engine.abort_request("running")
    assert_serves(llama, llm, request, live)


def test_the_room_of_a_removed_adapter_is_free_at_once(llama, eager):
    llm = eager(max_cpu_loras=1, lora_disk_bytes=0)
    update(llm, trainer(llama))
    llm.llm_engine.core.adapters.remove(1)
    live = trainer(llama, seed=1)
    assert_serves(llama, llm, update(llm, live, 2), live)


def test_a_full_disk_refuses_the_new_adapter(llama, eager, monkeypatch):
    llm = eager(max_cpu_loras=1)
    live = trainer(llama)
    request = update(llm, live)
    monkeypatch.setattr(os, "pwritev", Mock(side_effect=OSError("no space left")))
    with pytest.raises(AdapterError, match="has room"):
        update(llm, trainer(llama, seed=1), 2)
    assert_serves(llama, llm, request, live)


def test_a_failed_disk_ends_only_its_adapters_requests(llama, eager, monkeypatch):
    llm = eager(max_cpu_loras=1)
    requests = [update(llm, trainer(llama, seed), seed) for seed in (1, 2)]
    monkeypatch.setattr(os, "preadv", Mock(side_effect=OSError("input/output error")))
    lost, kept = (output.outputs[0] for output in generate(llm, requests, [9, 9]))
    assert (lost.finish_reason, kept.finish_reason) == ("error", "length")
    assert "load it again with load_inplace" in lost.stop_reason


def test_a_pinned_id_follows_its_updates(llama, eager):
    llm = eager(**ONE_IN_THE_POOL)
    live = trainer(llama)
    update(llm, live)
    llm.llm_engine.pin_lora(1)
    for _ in range(3):
        update(llm, perturb(live))
        assert_serves(llama, llm, update(llm, perturb(live)), live)


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps_every", [10, 10**6], ids=["stepping", "never stepping"])
def test_a_thousand_updates_leave_memory_flat(llama, engine_on, device, steps_every):
    llm = engine_on(device)
    live = make_peft_model(llama.model, device=device, r=256, target_modules=["up_proj"])
    changed = next(each for each in live.parameters() if each.requires_grad).data

    def run(count):
        for index in range(1, count + 1):
            changed.normal_(std=0.01)
            request = update(llm, live)
            if index % steps_every == 0:
                generate(llm, [request], [3], scored(1))
        gc.collect()
        on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
        return psutil.Process().memory_info().rss, on_device, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = run(50)
        size = llm.llm_engine.core.stats().lora_host_bytes
        resident, on_device, objects = (b - a for a, b in zip(before, run(1000), strict=True))
    finally:
        tracemalloc.stop()
    assert llm.llm_engine.core.stats().lora_host_bytes == size > 500_000
    assert resident < 50 * size
    assert on_device <= size
    assert objects < 500_000


@pytest.mark.gpu
def test_staging_is_bounded_and_ends_with_sleep(llama, engine_on, monkeypatch):
    def staged():
        return [manager.host_cache.peek(manager.find(i)).is_cuda for i in sorted(manager.ids())]

    llm = engine_on("cuda", **ONE_IN_THE_POOL)
    manager = llm.llm_engine.core.adapters
    lives = [trainer(llama, seed, "cuda") for seed in range(4)]
    requests = [update(llm, lives[0], 1)]
    monkeypatch.setattr(host_cache, "_MAX_STAGED_BYTES", manager.host_cache.memory_bytes)
    requests += [update(llm, lives[1], 2), update(llm, lives[2], 3)]
    assert staged() == [False, True, True]
    manager.sleep()
    requests.append(update(llm, lives[3], 4))
    assert staged() == [False] * 4
    manager.wake_up()
    for request, live in zip(requests, lives, strict=True):
        assert_serves(llama, llm, request, live)


@pytest.mark.parametrize("device", DEVICES)
def test_a_trainer_updates_while_the_engine_sleeps(llama, engine_on, device):
    llm = engine_on(device, enable_sleep_mode=True)
    live = trainer(llama, device=device)
    request = update(llm, live)
    for is_updated in (False, True, False):
        assert_serves(llama, llm, request, live)
        llm.sleep()
        if device == "cpu":  # where sleep frees nothing
            llm.llm_engine.core.executor.runner.pool.tile_table.fill_(-1)
        if is_updated:  # with another layout, so that the old tile table would not serve
            live = trainer(llama, device=device, r=20)
            request = update(llm, live)
        llm.wake_up()
    assert_serves(llama, llm, request, live)


def test_async_requests_with_load_inplace_share_one_adapter(llama):
    async def roll_out():
        async with AsyncLLM(llama.model, compile=False, **CPU | LONG_LIVED) as engine:
            request = LoRARequest.from_peft("policy", 1, live, load_inplace=True)
            params = SamplingParams(temperature=0, max_tokens=2, logprobs=3)
            return [
                [each async for each in engine.generate(random_prompt(99), params, name, request)]
                for name in "ab"
            ]

    live = trainer(llama)
    (*_, first), (*_, second) = asyncio.run(roll_out())
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
    assert_matches(llama, second, live)


def test_two_ranks(llama, eager):
    with eager(tensor_parallel_size=2, **LONG_LIVED) as llm:
        for live in (trainer(llama, r=20), trainer(llama, use_dora=True)):
            for _ in range(2):
                assert_serves(llama, llm, update(llm, perturb(live)), live)
