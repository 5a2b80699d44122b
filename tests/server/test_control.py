"""The routes that pause a server and put it to sleep."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from compiled_lora.cli import main
from compiled_lora.server.control import WEIGHT_TRANSFER_ROUTES
from tests.server.conftest import KEY, serving, wait_for

FLAGS = ["--enable-control-routes", "--enable-sleep-mode", "--allow-runtime-lora-updating"]
CHANGES = ["/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache"]
QUESTIONS = ["/is_paused", "/is_sleeping", "/server_info", "/get_world_size"]
BODY = {
    "prompt": [7] * 70,
    "max_tokens": 4,
    "seed": 1,
    "ignore_eos": True,
    "return_token_ids": True,
}
LONG = BODY | {"max_tokens": 200}
SECRET = "a-secret-of-the-config"


@pytest.fixture(scope="module")
def shared(text_model):
    with serving(text_model, *FLAGS, "--download-dir", text_model.parent / SECRET) as own:
        yield own


@pytest.fixture
def server(shared):
    yield shared
    for route in ("/wake_up", "/resume"):
        shared.http.post(route).raise_for_status()


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def state(server):
    return server.http.get("/is_paused").json() | server.http.get("/is_sleeping").json()


@contextlib.contextmanager
def started(server, body=LONG):
    """A streamed answer that has begun. Yields a function that gives all of its choices."""
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line[6:7] == "{")
        first = next(chunks)
        yield lambda: [chunk.get("choices", [chunk])[0] for chunk in (first, *chunks)]


def token_ids(choices):
    return [token_id for choice in choices for token_id in choice["token_ids"]]


def test_they_are_off_by_default_and_behind_the_key(scripted, server):
    for method, routes in (("POST", [*CHANGES, *WEIGHT_TRANSFER_ROUTES]), ("GET", QUESTIONS)):
        for route in routes:
            assert scripted.http.request(method, route).status_code == 404
            assert (
                server.http.request(method, route, headers={"Authorization": ""}).status_code == 401
            )
    assert server.http.post("/pause", headers={"Origin": "https://example.com"}).status_code == 403
    assert state(server) == {"is_paused": False, "is_sleeping": False}
    assert {*CHANGES, *QUESTIONS} <= server.http.get("/openapi.json").json()["paths"].keys()


def test_they_are_refused_with_replicas(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    with pytest.raises(SystemExit, match="VLLM_SERVER_DEV_MODE, is not supported with --replicas"):
        main(["serve", "./no-model", "--replicas", "2"])


def test_a_pause_aborts_by_default_and_new_requests_wait(server, threads):
    with started(server) as choices:
        assert server.http.post("/pause").json() == {"status": "paused"}
        assert choices()[-1]["finish_reason"] == "abort"
    late = threads.submit(server.post, "completions", **BODY)
    server.wait_until(num_requests_waiting=1, num_requests_running=0)
    assert state(server) == {"is_paused": True, "is_sleeping": False}
    assert server.http.post("/resume").json() == {"status": "resumed"}
    usage = late.result().json()["usage"]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (4, 0)


def test_a_pause_may_wait_for_the_open_requests(server):
    with started(server) as choices:
        server.http.post("/pause?mode=wait&clear_cache=false").raise_for_status()
        assert server.metrics()["num_requests_running"] == 0
        assert choices()[-1]["finish_reason"] == "length"
    server.http.post("/resume")
    for num_cached in (64, 0):
        usage = server.post("completions", **BODY).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == num_cached
        assert server.http.post("/reset_prefix_cache").json() == {"success": True}


def test_an_embedding_that_a_pause_aborts_is_an_error(server, threads):
    prompts = [[3 + index % 300, 3 + index // 300] * 250 for index in range(400)]
    embedding = threads.submit(server.post, "embeddings", input=prompts, pooling="mean")
    wait_for(lambda: server.metrics()["num_requests_waiting"])
    server.http.post("/pause")
    assert embedding.result().status_code == 503


def test_a_sleeping_server_refuses_requests_unless_paused_and_loses_none(server, threads, llama):
    expected = token_ids(server.post("completions", **LONG).json()["choices"])
    with started(server) as choices:
        server.http.post("/sleep?level=1").raise_for_status()
        assert state(server) == {"is_paused": False, "is_sleeping": True}
        assert server.metrics()["num_requests_waiting"] == 1
        refused = server.post("completions", **BODY)
        assert (refused.status_code, server.http.get("/health").status_code) == (503, 200)
        assert "asleep" in refused.json()["error"]["message"]

        server.http.post("/pause?mode=keep")
        adapter = {"lora_name": "new", "lora_path": str(llama.loras[0].lora_path)}
        server.post("load_lora_adapter", **adapter).raise_for_status()
        held = threads.submit(server.post, "completions", model="new", **BODY)
        server.wait_until(num_requests_waiting=2)
        assert server.http.post("/wake_up?tags=weights").json() == {"is_sleeping": True}
        assert (
            server.http.post("/wake_up?tags=kv_cache&tags=weights").json()["is_sleeping"] is False
        )
        server.http.post("/resume")
        assert token_ids(choices()) == expected
    assert held.result().json()["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("/sleep?level=2", 400, "level 2 is not supported"),
        ("/pause?mode=soon", 400, "mode: Input should be 'abort', 'wait' or 'keep'"),
        ("/pause?clear=true", 400, "'clear' is not supported"),
        ("/wake_up?tags=all", 400, "not 'all'"),
        *((route, 501, "/v1/load_lora_adapter") for route in WEIGHT_TRANSFER_ROUTES),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(server, url, status, message):
    answer = server.http.post(url)
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]
    assert not any(state(server).values())


def test_server_info_has_resolved_settings_and_no_secret(server):
    answer = server.http.get("/server_info?config_format=json")
    info = answer.json()["vllm_config"]
    resolved = {"dtype": "torch.float32", "max_model_len": 512, "quantization": None}
    assert resolved.items() <= info["model_config"].items()
    assert json.loads(server.http.get("/server_info").json()["vllm_config"]) == info
    assert KEY not in answer.text
    assert SECRET not in answer.text


@pytest.mark.long
def test_a_sleeping_server_stops_without_waiting_for_its_requests(text_model):
    with serving(text_model, *FLAGS) as server, started(server) as choices:
        server.http.post("/sleep").raise_for_status()
        server.process.terminate()
        assert choices()[-1]["error"]["code"] == 503
        assert server.process.wait(20) == 0
