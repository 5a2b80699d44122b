"""The engine's side of the pipe, under faults that no request can cause."""

import gc
import itertools
import multiprocessing
import pickle
import shutil
import threading
import time
from unittest import mock

import pytest

from compiled_lora import ConfigError, SamplingParams
from compiled_lora.adapters.loader import AdapterLoader
from compiled_lora.api.request import Chat
from compiled_lora.api.stats import Acceptance
from compiled_lora.engine.input_processor import InputProcessor
from compiled_lora.engine.request_state import RequestState
from compiled_lora.runner.executor import Executor
from compiled_lora.server import adapter_names
from compiled_lora.server.config import ServingConfig
from compiled_lora.server.engine_process import EngineProcess
from compiled_lora.server.messages import (
    ApiError,
    Failure,
    Job,
    NamedAdapter,
    Ready,
    RemoteCall,
    RemoteResult,
)
from compiled_lora.server.monitoring.counts import Counts
from compiled_lora.server.monitoring.labels import BASE, OTHER, ByAdapter
from compiled_lora.server.monitoring.snapshot import EngineSnapshot
from compiled_lora.server.roots.folder import FolderRoot
from tests.conftest import CPU
from tests.models import VOCAB, WEIGHTS
from tests.server.conftest import wait_for


class Pipe:
    """The HTTP process's end. A job has the id of the call that starts it."""

    def __init__(self, connection):
        self.connection, self.ids, self.replies, self.events = (
            connection,
            itertools.count(1),
            {},
            {},
        )

    def start(self, prompt=5, adapters=(), request_id="", max_tokens=2):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0, logprobs=0)
        prompt = prompt if isinstance(prompt, Chat) else {"prompt_token_ids": [prompt]}
        named, job_id = [NamedAdapter(name, 1, "model") for name in adapters], next(self.ids)
        job = Job([prompt], params, "base", named, request_id=request_id)
        self.connection.send(RemoteCall(job_id, "generate", (job_id, job)))
        return job_id

    def result(self, job_id):
        """The error that ends a job, or else its last delta."""
        if isinstance(reply := self.await_in(self.replies, job_id), ApiError):
            return reply
        event = self.await_in(self.events, job_id)
        return event.error if isinstance(event, Failure) else event.deltas[-1]

    def generate(self, prompt=5, adapters=()):
        return self.result(self.start(prompt, adapters))

    def call(self, method, *arguments):
        self.connection.send(RemoteCall(call_id := next(self.ids), method, arguments))
        return self.await_in(self.replies, call_id)

    def snapshot(self):
        return pickle.loads(self.call("snapshot"))

    def await_in(self, table, key):
        while key not in table:
            assert self.connection.poll(20)
            if isinstance(message := self.connection.recv(), RemoteResult):
                self.replies[message.call_id] = message.value
            else:
                self.events |= {event.job_id: event for event in message}
        return table[key]


@pytest.fixture
def root(llama, tmp_path, monkeypatch):
    """Two adapters, whose folders are looked at for every request, and with no wait."""
    monkeypatch.setattr(adapter_names, "RECHECK_SECONDS", 0)
    monkeypatch.setattr("compiled_lora.server.roots.base.SETTLE_SECONDS", 0)
    for name, lora in zip("ab", llama.loras, strict=False):
        shutil.copytree(lora.lora_path, tmp_path / name)
    return tmp_path


@pytest.fixture
def engine(llama, root, request):
    ours, theirs = multiprocessing.Pipe()
    settings = CPU | {"compile": False} | getattr(request, "param", {})
    config = ServingConfig(str(llama.model), settings, ["base"], {}, str(root))
    thread = threading.Thread(target=EngineProcess(config, theirs).run)
    thread.start()
    assert ours.recv() == Ready(512)
    yield Pipe(ours)
    ours.send(None)
    thread.join(60)
    gc.unfreeze()
    assert not thread.is_alive()


@pytest.fixture
def generate(engine):
    return engine.generate


def before(owner, method, action):
    """Patches a method so that `action` is first given its arguments."""
    original = getattr(owner, method)

    def patched(self, *arguments, **options):
        action(*arguments)
        return original(self, *arguments, **options)

    return mock.patch.object(owner, method, patched)


def test_only_the_users_own_mistake_is_a_400(generate, caplog):
    error = generate(VOCAB)
    assert (error.status, error.param) == (400, "prompt")
    assert not caplog.text
    with mock.patch.object(InputProcessor, "process", side_effect=ValueError("a fault of ours")):
        error = generate(5)
    assert error.status == 500
    assert "a fault of ours" in caplog.text


def test_a_failed_step_is_its_requests_last_event_and_not_the_servers(generate):
    with mock.patch.object(Executor, "execute", side_effect=MemoryError("no room")):
        failed = generate(5)
    assert failed.finish_reason == "error"
    assert failed.stop_reason.startswith("the engine's step failed with")
    assert "no room" not in failed.stop_reason
    assert generate(5).finish_reason == "length"


@pytest.mark.parametrize("fault", ["reporting", "pickling"])
def test_a_fault_in_one_requests_report_ends_only_that_request(engine, fault, caplog):
    take_deltas = RequestState.take_deltas

    def faulty(state):
        if state.prompt.token_ids != [7]:
            return take_deltas(state)
        if fault == "reporting":
            raise ValueError("a fault of ours")
        return [delta._replace(text=threading.Lock()) for delta in take_deltas(state)]

    with mock.patch.object(RequestState, "take_deltas", faulty):
        results = list(map(engine.result, [engine.start(token) for token in (5, 7, 6, 7, 8)]))
    assert [result.finish_reason for result in results[::2]] == ["length"] * 3
    assert results[1::2] == [ApiError.internal()] * 2
    assert "Traceback" in caplog.text


def test_a_reply_that_cannot_be_pickled_is_a_500(engine):
    with mock.patch.object(EngineProcess, "list_adapters", return_value=threading.Lock()):
        assert engine.call("list_adapters") == ApiError.internal()
    assert engine.call("list_adapters") == {"a": "a", "b": "b"}


@pytest.mark.parametrize("slow", ["read", "read in mixes", "template"])
def test_requests_that_wait_for_one_slow_thing_hold_up_no_others(engine, slow, monkeypatch):
    monkeypatch.setattr(adapter_names, "RECHECK_SECONDS", 60)
    release, chat = threading.Event(), Chat([], None, {})
    patch = before(AdapterLoader, "load", lambda r, _: r.lora_name == "a" and release.wait(60))
    if slow == "template":
        patch = before(
            InputProcessor, "process", lambda r, _: r.prompt == chat and release.wait(60)
        )
    with patch:
        try:
            spellings = ["./" * (index % 100) + "a" for index in range(1100)]
            if slow == "read in mixes":
                waiting = [engine.start(5, ["a", f"b{index}"]) for index in range(1100)]
            else:
                waiting = [engine.start(chat if slow == "template" else 5, [n]) for n in spellings]
            assert engine.generate(5).finish_reason == "length"
            assert engine.generate(5, ["b"]).finish_reason == "length"
            assert engine.snapshot().stats.num_requests_running == 0
            for job_id in waiting[1:]:
                engine.call("abort", job_id)
            assert not engine.replies.keys() & waiting
        finally:
            release.set()
        first, *_, last = results = list(map(engine.result, waiting))
    assert last == ApiError.client_gone()
    if slow == "read":
        assert (first.finish_reason, results[1].finish_reason) == ("length", "abort")


def test_slow_first_reads_of_many_adapters_hold_up_none_that_is_loaded(engine):
    engine.generate(5, ["a"])
    release = threading.Event()
    with before(FolderRoot, "snapshot", lambda name: name == "a" or release.wait(60)):
        try:
            waiting = [engine.start(5, [f"cold{index // 4}"]) for index in range(1100)]
            assert engine.generate(5).finish_reason == "length"
            assert engine.generate(5, ["./a"]).finish_reason == "length"
            assert engine.snapshot().stats.lora_adapters == 1
        finally:
            release.set()
        assert {engine.result(job_id).status for job_id in waiting} == {404}


def test_files_that_change_while_they_are_read_are_not_served(engine, root):
    def score(name):
        result = engine.generate(5, [name])
        return result if isinstance(result, ApiError) else result.logprobs

    def finish_copy(*_):
        shutil.copytree(root / "b", root / "a", dirs_exist_ok=True)

    old, new = score("a"), score("b")
    shutil.copy(root / "b" / "adapter_config.json", root / "a")
    with before(AdapterLoader, "load", finish_copy):
        assert score("a") == old
    assert score("a") == new != old

    engine.call("unload_adapter", "a")
    with before(AdapterLoader, "load", finish_copy):
        assert score("a").status == 409
    assert engine.snapshot().stats.lora_adapters == 1


def test_a_request_keeps_the_adapter_that_it_found(engine, root):
    """Between its finding one adapter and its next, the first is unloaded and deleted."""
    found, release = threading.Event(), threading.Event()
    engine.generate(5, ["a"])
    with before(AdapterLoader, "load", lambda *_: (found.set(), release.wait(20))):
        job_id = engine.start(5, ["a", "b"])
        assert found.wait(20)
        assert engine.call("unload_adapter", "a") is None
        shutil.rmtree(root / "a")
        release.set()
        assert engine.result(job_id).finish_reason == "length"


TINY_TIERS = {"max_loras": 1, "max_lora_rank": 48, "max_cpu_loras": 1, "lora_disk_bytes": 0}


@pytest.mark.parametrize("engine", [TINY_TIERS], indirect=True)
def test_an_error_that_ends_an_answer_shows_no_path_and_no_other_name(engine, root):
    shutil.copytree(root / "a", root / "twin")
    for name, path in (("mine", "a"), ("theirs", "twin"), ("large", "b")):
        assert engine.call("load_adapter", name, path, False) is None
    engine.generate(5, ["large"])
    for folder in ("a", "twin"):
        (root / folder / WEIGHTS).unlink()
    failed = engine.generate(5, ["mine"])
    assert failed.finish_reason == "error"
    assert "'mine'" in failed.stop_reason
    assert [word for word in (str(root), "theirs", "twin") if word in failed.stop_reason] == []


@pytest.mark.parametrize("num_adapters", [100, 103])
def test_the_counts_of_speculation_keep_to_the_cap_on_labels(eager, monkeypatch, num_adapters):
    core, one = eager().llm_engine.core, Acceptance(1, 2, 1)
    names = [f"a{index}" for index in range(num_adapters)]
    monkeypatch.setattr(core, "acceptance", dict.fromkeys([*names, None], one))
    rest = {OTHER: Acceptance(3, 6, 3)} if num_adapters > 100 else {}
    snapshot = EngineSnapshot.take(core, [], Counts(), ByAdapter(100, Counts))
    assert snapshot.acceptance == dict.fromkeys([*names[:100], BASE], one) | rest


def test_a_root_that_is_missing_is_refused_before_the_model_loads(tmp_path):
    with pytest.raises(ConfigError, match=r"--lora-root .* is not a folder"):
        EngineProcess(ServingConfig("./nowhere", {}, ["base"], {}, str(tmp_path / "typo")), None)


def test_a_faults_line_has_the_http_requests_id(engine, caplog):
    with mock.patch.object(InputProcessor, "process", side_effect=ValueError):
        engine.result(engine.start(request_id="early"))
    with mock.patch.object(RequestState, "read_token", side_effect=ValueError):
        engine.result(engine.start(request_id="late"))
    assert [line.split()[1] for line in caplog.messages] == ["'early'", "'late':"]


def test_requests_with_one_id_stay_apart(engine):
    first, second = (engine.start(request_id="same", max_tokens=n) for n in (500, 50))
    engine.await_in(engine.replies, first)
    engine.call("abort", first)
    assert [engine.result(job).finish_reason for job in (first, second)] == ["abort", "length"]


@pytest.mark.parametrize("engine", [{"max_loras": 1}], indirect=True)
def test_a_snapshot_tells_running_adapters_from_waiting_ones(engine):
    for name in "ab":
        assert engine.call("load_adapter", name, name, False) is None
    jobs = []
    for name in "ab":
        jobs.append(engine.start(5, [name], max_tokens=500))
        engine.await_in(engine.replies, jobs[-1])
    wait_for(lambda: engine.snapshot().total.generation_tokens)
    busy = engine.snapshot()
    assert (busy.running_adapters, busy.waiting_adapters, busy.max_loras) == (["a"], ["b"], 1)
    assert busy.resident["device"] == {"a": 1, OTHER: 0}
    assert busy.resident["host"] == {"a": 1, "b": 1, OTHER: 0}

    time.sleep(0.05)
    engine.call("abort", jobs[0])
    wait_for(lambda: "b" in engine.snapshot().by_adapter)
    counts = engine.snapshot().by_adapter
    assert counts["a"].queue.seconds < counts["a"].first_token.seconds
    assert 0.05 < counts["b"].queue.seconds < counts["b"].first_token.seconds


@pytest.mark.parametrize("engine", [TINY_TIERS], indirect=True)
def test_an_evicted_adapter_is_not_resident(engine):
    for name in "ab":
        engine.generate(5, [name])
    assert engine.snapshot().resident["host"] == {"b": 1, OTHER: 0}
