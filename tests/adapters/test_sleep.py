"""What the adapters' manager does while the engine sleeps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compiled_lora import AdapterError, LoRARequest
from compiled_lora.adapters.sources import FolderSource
from tests.models import generate, make_adapter


@pytest.fixture
def dora(llama, tmp_path):
    folder = make_adapter(llama.model, tmp_path, use_dora=True, target_modules=["q_proj"])
    return LoRARequest("dora", 50, folder)


def test_the_pool_is_filled_again_after_sleep(llama, eager):
    llm = eager()
    manager = llm.llm_engine.core.adapters
    pinned, other, added = llama.loras[:3]
    generate(llm, [pinned, other], [9, 9])
    llm.llm_engine.pin_lora(pinned.lora_int_id)
    manager.sleep()
    llm.llm_engine.core.executor.runner.pool.storage.fill_(torch.nan)
    llm.llm_engine.add_lora(added)
    llm.llm_engine.pin_lora(added.lora_int_id)
    manager.wake_up(with_pool=False)
    manager.sync()
    assert manager.pool.used == 0
    manager.wake_up()
    assert manager.pool.used == manager.find(1).size + manager.find(3).size
    for output in generate(llm, [pinned, other, added], [9, 9, 9]):
        llama.oracle.assert_matches(output)


def test_only_a_read_that_needs_the_weights_is_refused(eager, dora):
    manager = eager().llm_engine.core.adapters
    manager.sleep()
    with pytest.raises(AdapterError, match="the engine is asleep"):
        manager.add(dora)
    manager.wake_up(with_pool=False)
    assert manager.add(dora)


def test_sleep_waits_for_a_read_in_progress(eager, dora, monkeypatch):
    started, may_go_on = threading.Event(), threading.Event()
    read_tensors = FolderSource.read_tensors

    def read_slowly(source):
        started.set()
        assert may_go_on.wait(30)
        return read_tensors(source)

    monkeypatch.setattr(FolderSource, "read_tensors", read_slowly)
    manager = eager().llm_engine.core.adapters
    with ThreadPoolExecutor(2) as threads:
        adding = threads.submit(manager.add, dora)
        assert started.wait(30)
        sleeping = threads.submit(manager.sleep)
        with pytest.raises(TimeoutError):
            sleeping.result(0.2)
        may_go_on.set()
        assert adding.result(30)
        sleeping.result(30)
