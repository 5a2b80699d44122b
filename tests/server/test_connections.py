"""Clients that are many, slow, or silent."""

import asyncio
import contextlib
import http.client
import resource
import selectors
import socket
import threading
import time
from unittest import mock

import httpx
import pytest
import uvicorn
from starlette.responses import Response

from compiled_lora.api.outputs import CompletionDelta, Logprob, ScoredToken
from compiled_lora.server import connections
from compiled_lora.server.app import make_app
from compiled_lora.server.backend import JobStream
from compiled_lora.server.config import HttpConfig, ServingConfig
from compiled_lora.server.messages import Progress, PromptInfo
from compiled_lora.server.run import bind
from tests.server.conftest import raw_completion, send, serving, wait_for

LONG = {"prompt": "hi", "max_tokens": 500, "ignore_eos": True}
ECHO = {"prompt": "a" * 400, "echo": True, "logprobs": 20, "n": 32, "max_tokens": 1}
"""Its answer is megabytes long, which is more than the kernel will hold."""


@contextlib.contextmanager
def soft_file_limit(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_the_429_is_reached_under_the_usual_limit_of_files(text_model):
    with contextlib.ExitStack() as stack:
        flags = ["--max-queued-requests", 1050, "--max-num-seqs", 1]
        with soft_file_limit(1024):
            server = stack.enter_context(serving(text_model, *flags))
        stack.enter_context(soft_file_limit(4096))
        with contextlib.ExitStack() as clients, selectors.DefaultSelector() as answered:
            for _ in range(1100):
                client = clients.enter_context(server.send(raw_completion(**LONG)))
                answered.register(client, selectors.EVENT_READ)

            def first_lines():
                return [key.fileobj.recv(12, socket.MSG_PEEK) for key, _ in answered.select(0)]

            wait_for(lambda: b"HTTP/1.1 429" in first_lines())
            assert server.http.get("/health", timeout=10).status_code == 200
        server.wait_until(num_requests_running=0, num_requests_waiting=0)
    assert "Traceback" not in "".join(server.log)


@pytest.mark.long
def test_stalled_clients_do_not_keep_a_server_from_stopping(text_model):
    with serving(text_model) as server, contextlib.ExitStack() as clients:
        for stream in (False, True):
            reader = clients.enter_context(server.send(raw_completion(**ECHO, stream=stream)))
            assert reader.recv(12) == b"HTTP/1.1 200"
        clients.enter_context(server.send(raw_completion(**LONG)[:-1]))
        server.process.terminate()
        assert server.process.wait(connections.STOPPING_STALL_SECONDS + 15) == 0
    assert "Traceback" not in "".join(server.log)


@pytest.mark.long
def test_an_idle_connection_outlasts_the_time_for_which_clients_reuse_it(text_model):
    with serving(text_model) as server:
        client = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)
        with contextlib.closing(client):
            for pause in (0, httpx.Limits().keepalive_expiry + 1):
                time.sleep(pause)
                client.request("GET", "/health")
                with client.getresponse() as response:
                    response.read()
                    assert response.status == 200


@pytest.mark.parametrize("protocol", ["h11", "auto"])
def test_only_clients_that_have_stalled_are_dropped(monkeypatch, protocol):
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)
    monkeypatch.setattr(connections, "_SWEEP_SECONDS", 0.05)
    size = 2**20

    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await asyncio.sleep(2 if scope["path"] == "/late" else 0)
        await Response(bytes(size))(scope, receive, send)

    async def run():
        watchdog = asyncio.create_task(connections.drop_stalled_clients(server))
        await server.serve([listener])
        watchdog.cancel()

    def get(path):
        return send(port, f"GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n".encode())

    def is_answered(client):
        client.request("GET", "/")
        return len(client.getresponse().read()) == size

    def num_received(client, pause=0):
        total = 0
        with client, contextlib.suppress(ConnectionResetError):
            while data := client.recv(2**16):
                total += len(data)
                time.sleep(pause * len(data) / size)
        return total

    listener = bind("127.0.0.1", 0)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
    listener.listen()
    port = listener.getsockname()[1]
    server = uvicorn.Server(
        uvicorn.Config(app, http=protocol, lifespan="off", log_config=None, timeout_keep_alive=600)
    )
    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    try:
        idle, resumed = (http.client.HTTPConnection("127.0.0.1", port, 20) for _ in range(2))
        assert all(map(is_answered, (idle, resumed)))
        resumed.send(b"GET / HT")
        silent = [send(port, raw_completion(**LONG)[:end]) for end in (0, 20, -1)]
        stopped, late = get("/"), get("/late")
        assert num_received(get("/"), pause=1.7) > size
        assert num_received(late) > size
        assert num_received(stopped) < size
        assert list(map(num_received, silent)) == [0, 0, 0]
        assert num_received(resumed.sock) == 0
        with contextlib.closing(idle):
            assert is_answered(idle)
    finally:
        server.should_exit = server.force_exit = True
        thread.join()


@pytest.mark.parametrize("stream", [False, True])
def test_others_get_turns_while_a_large_answer_is_written(stream):
    entry = Logprob(-1.0, 1, "a")
    scored = [ScoredToken(entry, {5: entry}, 0, 5)] * 300
    config = ServingConfig("base", {}, ["base"], {})
    turns = 0

    async def open_job(job):
        opened = JobStream(1, job)
        opened.prompts = [PromptInfo(300, "a" * 300)]
        blank = CompletionDelta(0, "", [], [], "length", None, False, scored, 0)
        opened.events.put_nowait(
            Progress(1, 0, [blank._replace(answer_index=index) for index in range(job.params.n)])
        )
        return opened

    async def ask():
        nonlocal turns
        app = make_app(
            mock.Mock(open=open_job, sampling_defaults={}),
            config,
            HttpConfig("", 0, [], False, 128),
        )
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            body = ECHO | {"n": 100, "stream": stream}
            asking = asyncio.create_task(client.post("http://test/v1/completions", json=body))
            while not asking.done():
                turns += 1
                await asyncio.sleep(0)
        return asking.result()

    assert asyncio.run(ask()).text.count('"finish_reason"') == 100
    assert turns > 100


def test_a_body_that_never_ends_gets_a_408(monkeypatch):
    async def body():
        yield b"{"
        await asyncio.sleep(60)

    async def ask():
        config = ServingConfig("base", {}, ["base"], {})
        app = make_app(mock.Mock(), config, HttpConfig("", 0, [], False, 128))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            headers = {"Content-Type": "application/json"}
            return await client.post("http://test/v1/completions", content=body(), headers=headers)

    monkeypatch.setattr("compiled_lora.server.exchange.STALL_SECONDS", 0.1)
    assert asyncio.run(ask()).status_code == 408
