import contextlib
import json
import re
import shutil
import socket
import threading
import time

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from compiled_lora import LLM
from tests.conftest import LONG_LIVED
from tests.processes import spawn
from tests.server.scripted import make_scripted
from tests.tiny_tokenizers import byte_level

KEY = "test-key"


@pytest.fixture(autouse=True)
def untouched_log(monkeypatch):
    """An app that is built in this process would take over its log, for every later test."""
    monkeypatch.setattr("compiled_lora.server.monitoring.routes.start_logging", lambda _: None)


@pytest.fixture(scope="session")
def text_model(tiny, tmp_path_factory):
    """The tiny Llama with a tokenizer of single bytes, so that characters span tokens."""
    folder = shutil.copytree(tiny().model, tmp_path_factory.mktemp("served") / "model")
    byte_level().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def offline(text_model):
    return LLM(text_model, compile=False, device="cpu", **LONG_LIVED)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server whose adapters each call a tool as one family does."""
    folder = tmp_path_factory.mktemp("scripted")
    with serving(make_scripted(folder), "--lora-root", folder / "adapters") as server:
        yield server


def raw_completion(**body):
    """The bytes of a request."""
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    return (head + data).encode()


def send(port, request):
    """A connection on which these bytes have been sent. It takes little before it must be read."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", port))
    connection.sendall(request)
    return connection


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Server:
    """A real `compiled-lora serve`, on a free port of the loopback address."""

    def __init__(self, model, *flags, has_key=True):
        shared = ["--port", 0, "--served-model-name", "base", "--no-compile"]
        shared += ["--api-key", KEY] if has_key else []
        shared += ["--device", "cpu", "--kv-cache-memory-bytes", 2**24]
        self.process, self.log = spawn("-m", "compiled_lora", "serve", model, *shared, *flags), []
        while not (found := re.search(r"listening on (\S+)", self.log[-1] if self.log else "")):
            self.log.append(self.process.stderr.readline())
            assert self.log[-1], "".join(self.log)
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()
        self.url = found[1]
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def post(self, route, **body):
        return self.http.post(f"/v1/{route}", json=body)

    def send(self, request):
        return send(self.http.base_url.port, request)

    def metrics(self):
        """By name, but the counts of ended sequences by their reason."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            s.labels.get("finished_reason") or s.name.removeprefix("compiled_lora:"): s.value
            for family in families
            for s in family.samples
            if not s.name.endswith("_created")
        }

    def wait_until(self, **wanted):
        deadline = time.monotonic() + 20
        while (found := {k: v for k, v in self.metrics().items() if k in wanted}) != wanted:
            assert time.monotonic() < deadline, found
            time.sleep(0.01)

    def engine_process(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "spawn_main" in " ".join(child.cmdline()))


@contextlib.contextmanager
def serving(model, *flags, **options):
    server = Server(model, *flags, **options)
    try:
        yield server
    finally:
        server.process.terminate()
        server.process.wait(30)
