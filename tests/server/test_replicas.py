"""Two replicas on a local Ray cluster."""

import asyncio
import contextlib
import re
import shutil
import time
from unittest import mock

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from compiled_lora import SamplingParams
from compiled_lora.server.adapter_names import RECHECK_SECONDS
from compiled_lora.server.config import HttpConfig, ServingConfig
from compiled_lora.server.messages import ApiError, NamedAdapter, TokenizerQuery
from compiled_lora.server.run import bind
from tests.distributed.conftest import is_running
from tests.heads import make_head
from tests.processes import spawn
from tests.server.conftest import serving, wait_for
from tests.server.scripted import CITY, make_scripted

pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings(r"ignore::DeprecationWarning:ray\..*")
PROMPT = [5, 6, 7, 8]
MODULES = ("fixed", "unloaded", "reloaded")


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for lora in tiny().loras:
        shutil.copytree(lora.lora_path, root / lora.lora_name)
    return root


@pytest.fixture(scope="module")
def server(text_model, tiny, root):
    flags = ["--replicas", 2, "--lora-root", root, "--allow-runtime-lora-updating"]
    flags += ["--lora-modules", *(f"{name}={tiny().loras[1].lora_path}" for name in MODULES)]
    with serving(text_model, *flags) as server:
        yield server
        children = psutil.Process(server.process.pid).children(recursive=True)
    assert server.process.returncode == 0
    psutil.wait_procs(children, timeout=10)
    assert not [child.cmdline() for child in children if is_running(child)]


def by_replica(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {s.labels["replica"]: s.value for s in samples if s.name == f"compiled_lora:{name}"}


def answer(server, model, **options):
    options = {"max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}} | options
    return server.client.completions.create(model=model, prompt=PROMPT, **options)


def text(server, model):
    return answer(server, model).choices[0].text


def listed(server):
    return {card.id: card.root for card in server.client.models.list()}


def actor_process(server, name):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return next(child for child in children if re.search(rf":{name}\b", str(child.cmdline())))


@pytest.fixture
def expected(offline, llama):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    loras = {lora.lora_name: lora for lora in llama.loras} | {"base": None, "fixed": llama.loras[1]}
    prompts = [{"prompt_token_ids": PROMPT}] * len(loras)
    outputs = offline.generate(prompts, params, lora_request=[*loras.values()])
    return {name: output.outputs[0].text for name, output in zip(loras, outputs, strict=True)}


@pytest.mark.slow
def test_requests_go_to_the_replica_that_holds_their_adapter(server, expected):
    for name in expected.keys() - {"base"}:
        assert text(server, name) == expected[name]
        time.sleep(1)  # until the router has heard
        before = by_replica(server, "generation_tokens_total")
        assert {text(server, name) for _ in range(10)} == {expected[name]}
        after = by_replica(server, "generation_tokens_total")
        assert sorted(after[replica] - before[replica] for replica in before) == [0, 80]
    assert sum(by_replica(server, "lora_adapters").values()) == 2 * len(MODULES) + 4


def test_a_replica_classifies_and_embeds(server, llama, root):
    guard = make_head(llama.model, root / "guard", 9, num_labels=3)
    try:
        (entry,) = server.http.post("/classify", json={"model": "guard", "input": PROMPT}).json()[
            "data"
        ]
    finally:
        server.post("unload_lora_adapter", lora_name="guard")
        shutil.rmtree(root / "guard")
    assert entry["logits"] == pytest.approx(guard.logits(PROMPT).tolist(), abs=2e-3)
    expected = llama.engine().embed([PROMPT, PROMPT[:2]], lora_request=llama.loras[1])
    found = server.client.embeddings.create(model="fixed", input=[PROMPT, PROMPT[:2]])
    for entry, output in zip(found.data, expected, strict=True):
        assert entry.embedding == pytest.approx(output.outputs.embedding, abs=1e-4)


def test_the_routes_are_those_of_one_server(server, expected, offline):
    def load(path, **options):
        return server.post("load_lora_adapter", lora_name="x", lora_path=path, **options)

    assert (
        "".join(c.choices[0].text for c in answer(server, "base", stream=True)) == expected["base"]
    )
    assert [load(path).status_code for path in ("..", "r8", "r8")] == [404, 200, 400]
    assert text(server, "x") == expected["r8"]
    assert load("r1-qk", load_inplace=True).status_code == 200
    assert text(server, "x") == expected["r1-qk"]
    assert "x" in [card.id for card in server.client.models.list()]
    assert server.post("unload_lora_adapter", lora_name="x").status_code == 200
    with pytest.raises(openai.NotFoundError):
        text(server, "x")
    assert server.post("completions", model="base", prompt=[999]).status_code == 400
    tokens = server.http.post("/tokenize", json={"model": "r8", "prompt": "hi"}).json()["tokens"]
    assert tokens == offline.get_tokenizer().encode("hi")
    assert server.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401

    with answer(server, "r8", stream=True, max_tokens=500, n=16, temperature=1) as stream:
        next(stream)
    wait_for(lambda: not any(by_replica(server, "num_requests_running").values()), 5)
    assert sum(by_replica(server, "generation_tokens_total").values()) < 16 * 500


def test_requests_follow_a_folder_by_any_spelling(server, root, expected):
    before = listed(server)
    assert before["r40-rslora"] == "r40-rslora"
    shutil.copytree(root / "r8", root / "new")
    assert {text(server, name) for name in ("new", "./new", "new/")} == {expected["r8"]}
    wait_for(lambda: listed(server) == before | {"new": "new"})
    shutil.copytree(root / "r40-rslora", root / "new", dirs_exist_ok=True)
    time.sleep(RECHECK_SECONDS)
    assert text(server, "new") == expected["r40-rslora"] != expected["r8"]
    shutil.rmtree(root / "new")
    time.sleep(RECHECK_SECONDS)
    error = server.post("completions", model="new", prompt=PROMPT).json()["error"]
    assert (error["code"], error["param"]) == (404, "model")
    wait_for(lambda: listed(server) == before)


def test_loads_and_unloads_outlive_the_ingress(server, expected):
    def is_healthy():
        with contextlib.suppress(httpx.TransportError):
            return server.http.get("/health", timeout=5).is_success

    for name in ("kept", "dropped", "reloaded"):
        fields = {"lora_name": name, "lora_path": "r8", "load_inplace": True}
        assert server.post("load_lora_adapter", **fields).is_success
    for name in ("dropped", "unloaded"):
        assert server.post("unload_lora_adapter", lora_name=name).is_success
    before = listed(server)
    ingress = actor_process(server, "Ingress")
    ingress.kill()
    wait_for(lambda: not is_running(ingress))
    wait_for(is_healthy, 120)

    assert listed(server) == before
    assert [text(server, name) for name in ("kept", "reloaded", "r8")] == [expected["r8"]] * 3
    assert text(server, "fixed") == expected["fixed"] != expected["r8"]
    for name in ("dropped", "unloaded"):
        assert server.post("completions", model=name, prompt=PROMPT).status_code == 404
    assert server.post("load_lora_adapter", lora_name="kept", lora_path="r8").status_code == 400


def test_the_log_has_each_replicas_lines_and_no_colours(server):
    log = "".join(server.log)
    assert (log.count("INFO device: cpu"), "\x1b[36m" in log) == (2, False)


def test_a_password_in_a_url_goes_no_further_than_the_ingress(server):
    refusal = server.post("load_lora_adapter", lora_name="z", lora_path="s3://me:hunter2@b/a")
    assert refusal.status_code == 400
    assert "hunter2" not in refusal.text + "".join(server.log)


@pytest.fixture
def start_replica():
    """await start_replica(engine): one with Ray's own multiplexing, and no cluster."""
    from ray.serve import multiplex

    from compiled_lora.server import replica

    async def start(engine):
        one = object.__new__(replica.Replica)
        with mock.patch.object(replica, "EngineClient", return_value=engine):
            await one.__init__(ServingConfig("m", {}, [], {}), 8)
        return one

    cut_off = ["_get_internal_replica_context", "MetricsPusher", "metrics", "ServeUsageTag"]
    with mock.patch.multiple(multiplex, **dict.fromkeys(cut_off, mock.DEFAULT)):
        yield start


def test_a_replica_loads_adapters_side_by_side(start_replica):
    from compiled_lora.server.replica import AdapterVersion

    async def load_both():
        both_are_loading = asyncio.Barrier(2)

        async def load_adapter(*_, **__):
            await both_are_loading.wait()

        engine = mock.Mock(load_adapter=load_adapter, unload_adapter=mock.AsyncMock())
        one = await start_replica(engine)
        loads = (one.load(AdapterVersion(name, name, 1)) for name in "ab")
        assert await asyncio.wait_for(asyncio.gather(*loads), 5) == [None, None]
        engine.unload_adapter.assert_not_called()

    asyncio.run(load_both())


def test_the_ingress_has_the_engines_defaults_and_asks_its_tokenizer(start_replica, root):
    from compiled_lora.server.ingress import Ingress

    engine = mock.AsyncMock(max_model_len=7, sampling_defaults={"top_p": 0.5}, listen=mock.Mock())
    engine.ask_tokenizer.side_effect = [[1, 2], ApiError(400, "no such token")]
    query = TokenizerQuery([NamedAdapter("./r8", 1, "model")], "a question")

    async def ask():
        one, handle = await start_replica(engine), mock.Mock()
        handle.describe.remote = one.describe
        handle.options().ask_tokenizer.remote = one.ask_tokenizer
        ingress = object.__new__(Ingress)
        config = ServingConfig("m", {}, ["m"], {}, str(root))
        await ingress.__init__(
            handle, mock.Mock(read=dict), config, HttpConfig("", 0, [], False, 8)
        )
        assert (ingress.max_model_len, ingress.sampling_defaults) == (7, {"top_p": 0.5})

        assert await ingress.ask_tokenizer(query) == [1, 2]
        assert '"r8"' in handle.options.call_args.kwargs["multiplexed_model_id"]
        calls = [mock.call.follow_adapter("r8", "model"), mock.call.ask_tokenizer(query)]
        assert engine.mock_calls[-2:] == calls
        with pytest.raises(ApiError) as refusal:
            await ingress.ask_tokenizer(query)
        assert refusal.value == ApiError(400, "no such token")

    asyncio.run(ask())


@pytest.mark.slow
def test_a_lost_replica_is_replaced_warm_while_the_other_serves(text_model, root, expected):
    del expected["fixed"]
    flags = ["--replicas", 2, "--compile", "--lora-root", root, "--allow-runtime-lora-updating"]
    with serving(text_model, *flags) as server:
        assert server.post("load_lora_adapter", lora_name="y", lora_path="r8").status_code == 200
        expected["y"], before = expected["r8"], by_replica(server, "lora_adapters").keys()
        victim = actor_process(server, "Replica")
        victim.kill()
        wait_for(lambda: not is_running(victim))
        assert {name: text(server, name) for name in expected} == expected
        wait_for(lambda: len(by_replica(server, "lora_adapters")) == 2, 120)
        assert len(by_replica(server, "lora_adapters").keys() & before) == 1
        assert {name: text(server, name) for name in expected} == expected
        assert "".join(server.log).count("compile cache miss") <= 1


@pytest.mark.slow
def test_a_tool_is_called_under_a_root_path(tmp_path):
    flags = ["--replicas", 1, "--lora-root", tmp_path / "adapters", "--root-path", "/llm"]
    with serving(make_scripted(tmp_path), *flags, "--allowed-origins", "*") as server:
        body = {"model": "qwen3", "messages": [{"role": "user", "content": "Weather?"}]}
        body["tools"] = [{"type": "function", "function": {"name": "weather"}}]
        for prefix in ("", "/llm"):
            route, origin = f"{prefix}/v1/chat/completions", {"Origin": "https://example.com"}
            response = server.http.post(route, json=body, headers=origin)
            (call,) = response.json()["choices"][0]["message"]["tool_calls"]
            assert call["function"] == {"name": "weather", "arguments": CITY}
            assert response.headers["access-control-allow-origin"] == "*"
            assert len(response.headers.get_list("x-request-id")) == 1


@pytest.mark.slow
def test_replicas_that_cannot_start_say_why():
    process = spawn("-m", "compiled_lora", "serve", "./nowhere", "--replicas", 2, "--port", 0)
    errors = process.communicate(timeout=120)[1]
    assert "error: the replicas did not start: cannot load the model './nowhere'" in errors


CLUSTER = """
import sys, time, ray, ray.serve
cluster = ray.init("local", include_dashboard=False)
ray.serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
print("address", cluster.address_info["gcs_address"], flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_the_address_is_the_real_one_if_serve_already_runs(text_model, monkeypatch):
    with bind("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    for name, value in (private | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test"}).items():
        monkeypatch.setenv(name, value)
    cluster = spawn("-c", CLUSTER, port)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cluster.communicate, timeout=60)
        cleanup.callback(cluster.terminate)
        found = next(line for line in cluster.stdout if line.startswith("address "))
        monkeypatch.setenv("RAY_ADDRESS", found.split()[1])
        with serving(text_model, "--replicas", 1) as server:
            assert server.url == f"http://127.0.0.1:{port}"
            assert answer(server, "base").usage.completion_tokens == 8
    assert "--host and --port have no effect" in "".join(server.log)
