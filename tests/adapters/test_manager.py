"""References to an adapter, under threads, and a source that is no folder."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compiled_lora import AdapterError, LoRAMix, LoRARequest
from compiled_lora.adapters.adapter import Adapter
from compiled_lora.adapters.loader import AdapterLoader
from compiled_lora.adapters.sources import AdapterSource, open_source
from tests.adapters.conftest import variants
from tests.models import edit_config, generate, ours


def held_bytes(manager):
    manager.sync()
    return manager.host_cache.memory_bytes


def test_equal_contents_are_held_once_until_the_last_id_and_lease_are_gone(llama, eager):
    manager, lora = eager().llm_engine.core.adapters, llama.loras[0]
    first, second = manager.acquire([lora, LoRARequest("copy", 9, lora.lora_path)])
    assert first.mix == second.mix
    size = 4 * manager.find(9).size
    for let_go in (
        lambda: manager.remove(1),
        lambda: manager.release(first),
        lambda: manager.remove(9),
    ):
        let_go()
        assert held_bytes(manager) == size
    manager.release(first)
    assert held_bytes(manager) == size
    manager.release(second)
    assert held_bytes(manager) == 0


def test_one_unreadable_adapter_leaves_no_trace_of_those_read_beside_it(llama, eager):
    manager = eager().llm_engine.core.adapters
    with pytest.raises(AdapterError, match="no folder"):
        manager.acquire([*llama.loras, LoRARequest("gone", 9, "/no/such/folder")])
    assert (manager.ids(), held_bytes(manager)) == (set(), 0)


def test_a_pin_is_refused_for_a_request_that_has_not_been_submitted_yet(llama, eager):
    manager = eager(max_loras=1, max_lora_rank=48).llm_engine.core.adapters
    (lease,) = manager.acquire([llama.loras[1]])
    manager.add(llama.loras[0])
    with pytest.raises(AdapterError, match="in use"):
        manager.pin(1)
    manager.release(lease)
    manager.pin(1)


def test_threads_that_load_reload_and_remove_leak_nothing(llama, eager):
    manager = eager().llm_engine.core.adapters

    def churn(seed):
        rng = random.Random(seed)
        ids = rng.sample(range(1, 4), 2)
        parts = [
            LoRARequest("a", i, rng.choice(llama.loras).lora_path, rng.random() < 0.3) for i in ids
        ]
        (lease,) = manager.acquire([LoRAMix([(part, 1.0) for part in parts])])
        manager.remove(rng.choice(ids))
        for adapter in lease.mix.adapters:
            assert len(manager.host_cache.fetch(adapter).result()) == adapter.size
        manager.release(lease)

    with ThreadPoolExecutor(8) as threads:
        for _ in threads.map(churn, range(200)):
            manager.sync()
    for lora_id in manager.ids():
        manager.remove(lora_id)
    assert held_bytes(manager) == 0


def test_another_path_for_a_known_id_is_warned_of_once(llama, eager, caplog):
    manager, (first, second, *_) = eager().llm_engine.core.adapters, llama.loras
    manager.add(first)
    manager.acquire([LoRARequest("a", 1, f"{first.lora_path}/")])
    assert "is not read" not in caplog.text
    for _ in range(3):
        (lease,) = manager.acquire([LoRARequest("b", 1, second.lora_path)])
        assert lease.mix.adapters == [manager.find(1)]
    assert caplog.text.count(f"{str(second.lora_path)!r} is not read") == 1


def test_an_alpha_of_zero_is_warned_of_once(eager, adapter_copy, caplog):
    edit_config(adapter_copy, lora_alpha=0)
    llm, lora = eager(), LoRARequest("a", 1, adapter_copy, load_inplace=True)
    for _ in range(2):
        adapted, base = generate(llm, [lora], [9]) + generate(llm, [None], [9])
        torch.testing.assert_close(ours(adapted), ours(base))
    assert caplog.text.count("lora_alpha is 0") == 1


def test_two_pinned_ids_of_one_adapter_take_its_room_once(llama, eager):
    manager = eager(max_loras=2, max_lora_rank=8).llm_engine.core.adapters
    for lora_id in (11, 12, 13):
        manager.add(LoRARequest("a", lora_id, llama.loras[0].lora_path))
        manager.pin(lora_id)
    assert manager.add(llama.loras[2])
    for lora_id in (11, 12):
        manager.remove(lora_id)
    manager.sync()
    assert manager.pool.used == manager.find(13).size


def test_a_step_and_a_request_do_not_visit_other_adapters(llama, eager, tmp_path, monkeypatch):
    manager = eager().llm_engine.core.adapters
    loras = list(variants(llama.loras[2], tmp_path, 60))
    for lora in loras:
        manager.add(lora)
        manager.pin(lora.lora_int_id)
    manager.sync()
    visited = set()
    monkeypatch.setattr(Adapter, "__hash__", lambda a: visited.add(id(a)) or object.__hash__(a))
    manager.release(*manager.acquire(loras[:1]))
    manager.sync()
    assert manager.host_cache.memory_bytes == 60 * 4 * manager.find(100).size
    assert visited == {id(manager.find(100))}


def test_the_loader_takes_any_source(llama):
    lora = llama.loras[0]
    folder = open_source(lora.lora_path)
    config, tensors = folder.read_config(), folder.read_tensors()

    class InMemory(AdapterSource):
        def read_config(self):
            return config

        def read_tensors(self):
            return tensors

    loader = AdapterLoader(llama.engine().llm_engine.core.executor.targets, 10**8)
    from_memory = loader.load(LoRARequest("a", 1, "nowhere"), InMemory())
    assert from_memory.adapter.content_hash == loader.load(lora).adapter.content_hash
