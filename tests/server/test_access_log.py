"""The access log, the counts of errors and their flags, around routes that are the tests' own."""

import asyncio
import contextlib
import logging
import re
from unittest import mock

import httpx
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client.parser import text_string_to_metric_families

from compiled_lora import ConfigError
from compiled_lora.cli import build_parser
from compiled_lora.cli.serving_flags import serving_config
from compiled_lora.server.monitoring import labels, routes
from compiled_lora.server.monitoring.access import record_of
from compiled_lora.server.monitoring.labels import BASE, OTHER, ByAdapter


def config_of(*flags):
    return serving_config(build_parser().parse_args(["serve", "base", *flags]))


@pytest.fixture
def client(caplog):
    """client(*flags) gives a function that sends a GET."""
    caplog.set_level(logging.INFO, "compiled_lora")

    def build(*flags):
        app = FastAPI()

        @app.get("/answer")
        async def answer(request: Request, model: str | None = None, status: int = 200):
            record = record_of(request)
            record.model, record.num_prompt_tokens, record.num_output_tokens = model, 3, 4
            return Response(record.request_id, status)

        @app.get("/stream")
        async def stream(request: Request):
            def events():
                yield "a"
                record_of(request).stream_error_status = 503

            return StreamingResponse(events())

        @app.get("/fault")
        async def fault():
            raise KeyError

        engine = mock.Mock(metrics=mock.AsyncMock(return_value=b""))
        routes.add_monitoring(app, engine, config_of(*flags))

        async def get(path, headers, params):
            transport = httpx.ASGITransport(app, raise_app_exceptions=False)
            async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
                return await http.get(path, headers=headers, params=params)

        def send(path, headers=None, **params):
            return asyncio.run(get(path, headers, params))

        send.app = app
        return send

    return build


def errors(get):
    (family,) = text_string_to_metric_families(get("/metrics").text)
    return {(s.labels["lora_name"], int(s.labels["status"])): s.value for s in family.samples}


def test_a_line_has_the_outcome_and_no_key(client, caplog):
    headers = {"X-Request-Id": "trace-1", "Authorization": "Bearer secret"}
    response = client()("/answer", headers, model="100%s\nforged", key="secret")
    assert response.text == response.headers["x-request-id"] == "trace-1"
    assert [re.sub(r"\d+ ms", "N ms", line) for line in caplog.messages] == [
        r"127.0.0.1 GET '/answer' 200 N ms id=trace-1 model='100%s\nforged' "
        "prompt_tokens=3 output_tokens=4"
    ]


@pytest.mark.parametrize("given", ["", "a b", "x" * 129, "é".encode(), "a\x1b[0m"])
def test_an_id_that_is_not_sane_is_replaced(client, given):
    response = client()("/answer", {"X-Request-Id": given})
    assert re.fullmatch("[0-9a-f]{32}", response.headers["x-request-id"])


@pytest.mark.parametrize(
    ("path", "status", "level"),
    [("/nowhere", 404, "INFO"), ("/fault", 500, "ERROR"), ("/stream", 503, "ERROR")],
)
def test_every_failure_has_an_id_a_line_and_a_count(client, caplog, path, status, level):
    get = client()
    request_id = get(path).headers["x-request-id"]
    (record,) = caplog.records
    assert record.levelname == level
    assert re.search(f"'{path}' {status} .* id={request_id}$", record.message)
    assert errors(get) == {(OTHER, status): 1}


@pytest.mark.parametrize("how", ["is heard of", "breaks a send"])
def test_a_client_that_leaves_a_stream_is_a_499(client, caplog, how):
    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        if message["type"] == "http.response.body":
            if how == "breaks a send":
                raise OSError
            await asyncio.sleep(60)

    version = "2.3" if how == "is heard of" else "2.4"
    scope = {"type": "http", "method": "GET", "path": "/stream", "headers": [], "query_string": b""}
    with contextlib.suppress(Exception):
        asyncio.run(client().app(scope | {"asgi": {"spec_version": version}}, receive, send))
    assert "'/stream' 499" in caplog.text


def test_behind_ray_the_header_is_left_to_its_proxy(client):
    assert "x-request-id" not in client("--replicas", "2")("/answer").headers


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        (["--uvicorn-log-level", "info"], ["/answer", "/metrics"]),
        (["--disable-access-log-for-endpoints", "/health, /metrics"], ["/answer"]),
        (["--disable-uvicorn-access-log"], []),
        (["--uvicorn-log-level", "warning"], []),
    ],
)
def test_flags_silence_lines_and_no_counts(client, caplog, flags, logged):
    get = client(*flags)
    get("/answer", model="base", status=400)
    assert errors(get) == {(BASE, 400): 1}
    assert re.findall("GET '(.*?)'", caplog.text) == logged


def test_made_up_names_get_no_label_and_take_none_from_a_real_adapter(client):
    get = client("--max-adapter-labels", "2", "--lora-modules", "given=p", "--lora-root", "r")
    for index in range(5):
        get("/answer", model=f"made-up-{index}", status=404)
    odd = 'q"\\'
    for spelling in (odd, f"./{odd}", f"{odd}/"):
        get("/answer", model=spelling)
        get("/answer", model=spelling, status=429)
    get("/answer", model="given", status=400)
    get("/answer", model="third")
    get("/answer", model="third", status=400)
    assert errors(get) == {(OTHER, 404): 5, (odd, 429): 3, ("given", 400): 1, (OTHER, 400): 1}


def test_only_an_idle_adapter_gives_up_its_label(monkeypatch):
    clock = mock.Mock(return_value=0)
    monkeypatch.setattr(labels, "time", mock.Mock(monotonic=clock))
    table = ByAdapter(2, list)
    for name in "abc":
        table.use(name).append(name)
    clock.return_value = labels.IDLE_SECONDS
    for name in "acd":
        table.use(name).append(name)
    assert table.values == {BASE: [], OTHER: ["c", "d"], "a": ["a", "a"], "c": ["c"]}
    assert ByAdapter(0, list).use("a") == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--metrics-prefix", "my-server:"],
        ["--metrics-prefix", "1a"],
        ["--metrics-prefix", "a\n"],
        ["--log-level", "loud"],
        ["--uvicorn-log-level", ""],
        ["--log-stats-interval", "0"],
        ["--log-stats-interval", "nan"],
        ["--max-adapter-labels", "-1"],
        ["--disable-access-log-for-endpoints", "health"],
    ],
)
def test_a_bad_value_is_refused_by_its_flag(flags):
    with pytest.raises(ConfigError, match=f"^{flags[0]} "):
        config_of(*flags)


def test_vllms_variables_hold_unless_a_flag_is_given(monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "3")
    config = config_of().monitoring
    assert (config.log_level, config.stats_interval) == (logging.ERROR, 3)
    config = config_of("--log-level", "debug", "--disable-log-stats").monitoring
    assert (config.log_level, config.stats_interval) == (logging.DEBUG, None)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "loud")
    with pytest.raises(ConfigError, match="VLLM_LOGGING_LEVEL"):
        config_of()
