"""Loading, reloading, pinning and removing adapters, and the tiers that hold them."""

import errno
import gc
import os
import shutil
import signal
import threading
from unittest.mock import Mock

import pytest
import torch

from compiled_lora import AdapterError, LoRARequest, RequestError, SamplingParams
from compiled_lora.adapters.peft import files
from tests.adapters.conftest import variants
from tests.devices import DEVICES
from tests.models import WEIGHTS, edit_config, generate, make_adapter, ours, random_prompt, scored

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=2)
SMALL = {"gpu_memory_utilization": 0.03}


def held(engine):
    """Bytes in host memory, and elements of the device pool."""
    return engine.core.adapters.host_cache.memory_bytes, engine.core.adapters.pool.used


def drain(engine):
    finished = {}
    while engine.has_unfinished_requests():
        finished |= {output.request_id: output for output in engine.step() if output.finished}
    return finished


def assert_answered_by(oracle, output, lora):
    torch.testing.assert_close(ours(output), oracle.for_output(output, lora), atol=2e-3, rtol=0)


def test_add_list_and_remove(llama, eager):
    engine, (first, second, *_) = eager().llm_engine, llama.loras
    assert [engine.add_lora(lora) for lora in (first, second, first)] == [True, True, False]
    assert engine.list_loras() == {1, 2}
    assert [engine.remove_lora(1), engine.remove_lora(1)] == [True, False]
    assert engine.list_loras() == {2}
    with pytest.raises(RequestError, match="no adapter has the id 1"):
        engine.pin_lora(1)
    with pytest.raises(RequestError, match="lora_int_id 5 is given to both"):
        generate(eager(), [LoRARequest("a", 5, "one"), LoRARequest("b", 5, "other")], [1, 1])


def test_a_reload_changes_new_requests_only_and_shares_no_cache(llama, eager, adapter_copy):
    llm, prompt, (old, new, *_) = eager(), random_prompt(140), llama.loras
    engine, lora = llm.llm_engine, LoRARequest("a", 9, adapter_copy)
    engine.add_request("in flight", prompt, scored(30), lora_request=lora)
    for _ in range(4):
        engine.step()
    shutil.copytree(new.lora_path, adapter_copy, dirs_exist_ok=True)
    engine.add_request("files changed", prompt, GREEDY, lora_request=lora)
    assert engine.add_lora(LoRARequest("a", 9, adapter_copy, load_inplace=True))
    engine.add_request("reloaded", prompt, GREEDY, lora_request=lora)
    (adapter_copy / WEIGHTS).write_bytes(b"")
    with pytest.raises(AdapterError, match="empty"):
        engine.add_lora(LoRARequest("a", 9, adapter_copy, load_inplace=True))
    outputs = drain(engine)
    (outputs["after a failed reload"],) = llm.generate(prompt, GREEDY, lora_request=lora)
    for name, weights, cached in [
        ("in flight", old, 0),
        ("files changed", old, 128),
        ("reloaded", new, 0),
        ("after a failed reload", new, 128),
    ]:
        assert_answered_by(llama.oracle, outputs[name], weights)
        assert outputs[name].num_cached_tokens == cached
    host, device = held(engine)
    assert host == 4 * device == 4 * engine.core.adapters.find(9).size


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("aborted", [False, True])
def test_memory_is_freed_when_the_last_request_ends(llama, eager, aborted, device):
    engine = eager(device=device, **SMALL).llm_engine
    params = SamplingParams(n=3, max_tokens=9, ignore_eos=True)
    engine.add_request("r", random_prompt(5), params, lora_request=llama.loras[0])
    engine.step()
    assert engine.remove_lora(1)
    assert all(held(engine))
    if aborted:
        engine.abort_request("r")
    else:
        assert [len(answer.token_ids) for answer in drain(engine)["r"].outputs] == [9] * 3
    assert held(engine) == (0, 0)


def test_a_pinned_adapter_is_never_evicted(llama, eager, tmp_path):
    llm = eager(max_loras=2, max_lora_rank=8, max_cpu_loras=2)
    engine, (pinned, second, *others) = llm.llm_engine, variants(llama.loras[0], tmp_path, 6)
    engine.add_lora(pinned)
    assert engine.pin_lora(pinned.lora_int_id)
    adapter = engine.core.adapters.find(pinned.lora_int_id)
    place = engine.core.adapters.pool.placement(adapter)
    for output in generate(llm, [*others, pinned], [120, 9, 30, 7, 11]):
        llama.oracle.assert_matches(output)
    generate(llm, others, [3] * 4)
    assert engine.core.adapters.pool.placement(adapter) == place
    assert engine.core.adapters.host_cache.is_in_memory(adapter)

    engine.add_lora(second)
    engine.add_request("r", random_prompt(3), GREEDY, lora_request=others[0])
    with pytest.raises(AdapterError, match="in use"):
        engine.pin_lora(second.lora_int_id)
    drain(engine)
    engine.pin_lora(second.lora_int_id)
    with pytest.raises(AdapterError, match="remove a pinned adapter"):
        generate(llm, others, [3])
    engine.remove_lora(pinned.lora_int_id)
    llama.oracle.assert_matches(*generate(llm, others, [3]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("disk_bytes", [None, 0], ids=["from the spill file", "from its files"])
def test_evicted_adapters_come_back(llama, eager, tmp_path, disk_bytes, device):
    sizes = {"max_loras": 3, "max_lora_rank": 8, "max_cpu_loras": 2, "lora_disk_bytes": disk_bytes}
    llm, loras = eager(device=device, **sizes, **SMALL), list(variants(llama.loras[0], tmp_path, 9))
    params = [scored(2 + i % 7) for i in range(18)]
    for output in generate(llm, loras, range(5, 95, 5), params):
        llama.oracle.assert_matches(output)
    assert (llm.llm_engine.core.adapters.host_cache.disk.used > 0) == (disk_bytes is None)


@pytest.mark.parametrize("disk_bytes", [None, 0])
def test_changed_files_are_never_served_under_a_known_id(llama, eager, adapter_copy, disk_bytes):
    llm = eager(max_cpu_loras=1, lora_disk_bytes=disk_bytes)
    lora = LoRARequest("a", 9, adapter_copy)
    llm.llm_engine.add_lora(lora)
    llm.llm_engine.add_lora(llama.loras[1])
    edit_config(adapter_copy, lora_alpha=1)
    changed, other = generate(llm, [lora, llama.loras[1]], [9, 9])
    llama.oracle.assert_matches(other)
    if disk_bytes is None:
        assert_answered_by(llama.oracle, changed, llama.loras[0])
    else:
        assert changed.outputs[0].finish_reason == "error"
        assert "files have changed" in changed.outputs[0].stop_reason


def test_an_equal_adapters_deleted_folder_does_no_harm(llama, eager, adapter_copy):
    llm, (kept, other, *_) = eager(max_cpu_loras=1, lora_disk_bytes=0), llama.loras
    for lora in (kept, LoRARequest("copy", 9, adapter_copy), other):
        llm.llm_engine.add_lora(lora)
    shutil.rmtree(adapter_copy)
    llama.oracle.assert_matches(*generate(llm, [kept], [9]))


@pytest.mark.gpu
def test_reads_take_no_more_of_the_device_when_there_are_more(llama, eager, tmp_path):
    """cuBLAS keeps a workspace of up to 32 MiB for each stream that it meets."""
    dora = make_adapter(llama.model, tmp_path, target_modules=["q_proj"], use_dora=True)
    engine, allocated = eager(device="cuda", **SMALL).llm_engine, []
    for _ in range(12):
        engine.add_lora(LoRARequest("dora", 1, dora, load_inplace=True))
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[-1] - allocated[0] < 4 * 2**25


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "I/O"), ZeroDivisionError()])
@pytest.mark.parametrize("disk_bytes", [None, 0])
def test_a_read_that_fails_in_any_way_ends_only_its_request(
    llama, eager, monkeypatch, error, disk_bytes
):
    llm, (evicted, kept, new, _) = eager(max_cpu_loras=1, lora_disk_bytes=disk_bytes), llama.loras
    for lora in (evicted, kept):
        llm.llm_engine.add_lora(lora)
    with monkeypatch.context() as patch:
        patch.setattr("compiled_lora.adapters.store.pinned_memory.zeros", Mock(side_effect=error))
        with pytest.raises(AdapterError, match=type(error).__name__):
            llm.llm_engine.add_lora(new)
        failed, other = generate(llm, [evicted, kept], [9, 9])
    assert failed.outputs[0].finish_reason == "error"
    assert type(error).__name__ in failed.outputs[0].stop_reason
    for output in (other, *generate(llm, [evicted], [9])):
        llama.oracle.assert_matches(output)


def in_a_child(work):
    """Fork, and return a function that lets the child work and gives its exit code."""
    gc.collect()  # what earlier tests' engines have reserved counts against a fork
    reader, writer = os.pipe()
    if not (child := os.fork()):
        code = 1
        try:
            signal.alarm(60)
            torch.set_num_threads(1)  # OpenMP's threads are gone too
            os.read(reader, 1)
            work()
            code = 0
        finally:
            os._exit(code)

    def finish():
        os.write(writer, b".")
        for end in (reader, writer):
            os.close(end)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    return finish


@pytest.mark.parametrize("first", ["child", "parent"])
def test_a_fork_shares_no_disk_tier(llama, eager, tmp_path, first):
    llm = eager(max_loras=1, max_lora_rank=8, max_cpu_loras=1)
    loras = list(variants(llama.loras[0], tmp_path, 6))
    generate(llm, loras[:3], [5] * 3)

    def replace_them():
        for lora in loras[:3]:
            llm.llm_engine.remove_lora(lora.lora_int_id)
        for output in generate(llm, loras[3:], [5] * 3):
            llama.oracle.assert_matches(output)

    def use_them():
        for output in generate(llm, loras[:3], [7] * 3):
            llama.oracle.assert_matches(output)

    if first == "child":
        assert in_a_child(replace_them)() == 0
        use_them()
    else:
        finish = in_a_child(use_them)
        replace_them()
        assert finish() == 0


def test_a_child_finishes_the_fetch_that_its_fork_interrupted(llama, eager, monkeypatch):
    engine, (slow, other, *_) = eager(max_cpu_loras=1, lora_disk_bytes=0).llm_engine, llama.loras
    for lora in (slow, other):
        engine.add_lora(lora)
    may_read, read, parent = threading.Event(), files.read_tensors, os.getpid()
    monkeypatch.setattr(
        files,
        "read_tensors",
        lambda path: (os.getpid() != parent or may_read.wait(60)) and read(path),
    )
    engine.add_request("r", random_prompt(5), GREEDY, lora_request=slow)
    engine.step()

    def answer():
        assert_answered_by(llama.oracle, drain(engine)["r"], slow)

    code = in_a_child(answer)()
    may_read.set()
    assert code == 0
    answer()


@pytest.mark.long
def test_two_thousand_adapters_stay_within_their_budgets(llama, eager, tmp_path):
    budgets = {"lora_host_memory_bytes": 400_000, "lora_disk_bytes": 2_000_000}
    llm = eager(max_loras=8, max_lora_rank=1, **budgets)
    loras, tiers = (
        list(variants(llama.loras[2], tmp_path, 2000)),
        llm.llm_engine.core.adapters.host_cache,
    )
    outputs = generate(llm, loras, [4] * 2000, scored(1))
    assert len(llm.llm_engine.list_loras()) == 2000
    assert 300_000 < tiers.memory_bytes <= 400_000
    assert 1_900_000 < tiers.disk.used <= 2_000_000
    for output in outputs[::333]:
        assert_answered_by(llama.oracle, output, output.lora_request)


@pytest.mark.parametrize("evicted", [False, True])
def test_a_slow_read_stalls_nobody_else(llama, eager, monkeypatch, evicted):
    engine, (slow, quick, *_) = eager(max_cpu_loras=1, lora_disk_bytes=0).llm_engine, llama.loras
    for lora in [slow] * evicted + [quick]:
        engine.add_lora(lora)
    may_read, read = threading.Event(), files.read_tensors
    monkeypatch.setattr(files, "read_tensors", lambda path: may_read.wait(60) and read(path))
    loader = threading.Thread(target=engine.add_lora, args=[slow])
    loader.start()
    if evicted:
        engine.add_request("slow", random_prompt(5), GREEDY, lora_request=slow)
    engine.add_request("quick", random_prompt(5), GREEDY, lora_request=quick)
    assert [o.request_id for _ in range(6) for o in engine.step() if o.finished] == ["quick"]
    may_read.set()
    loader.join()
    assert engine.list_loras() == {1, 2}
    assert list(drain(engine)) == ["slow"] * evicted
