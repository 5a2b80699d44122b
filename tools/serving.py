"""The mixed workload, streamed through `compiled-lora serve` on the loopback address."""

import contextlib
import re
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from compiled_lora.cli import load_test
from tools.workloads import Job, Workspace, mixed_jobs

ADAPTERS = 32
SCRAPE_SECONDS = 0.05


def mixed_over_http(space: Workspace, settings: Mapping[str, Any]) -> float:
    """Output tokens a second, with the logs at their defaults and the metrics being read."""
    warm_up, jobs = mixed_jobs(space, ADAPTERS)
    loras = [space.adapter(index) for index in range(ADAPTERS)]
    modules = [f"{lora.lora_name}={lora.lora_path}" for lora in loras]
    with _server(space, {**settings, "lora_modules": modules, "port": 0}) as url:
        _send(url, warm_up)
        with _scraping(url):
            return _send(url, jobs)


def _send(url: str, jobs: Sequence[Job]) -> float:
    plan = [load_test.Planned(0, job.adapter_name, job.prompt, job.max_tokens) for job in jobs]
    records = load_test.run(url, None, lambda _: plan)
    assert [record.error or record.output_tokens for record in records] == [
        job.max_tokens for job in jobs
    ]
    return load_test.summarise(records)["output tokens a second"]


@contextlib.contextmanager
def _server(space: Workspace, settings: Mapping[str, Any]) -> Iterator[str]:
    command = [sys.executable, "-m", "compiled_lora", "serve", str(space.model), *_flags(settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        log = ""
        try:
            for line in process.stderr:
                if found := re.search(r"listening on (\S+)", log := log + line):
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield found[1]
                    return
            sys.exit(f"the server did not start:\n{log}")
        finally:
            process.terminate()


@contextlib.contextmanager
def _scraping(url: str) -> Iterator[None]:
    """Read the metrics for the length of the block, as an inference gateway would."""
    is_done = threading.Event()

    def scrape() -> None:
        while not is_done.wait(SCRAPE_SECONDS):
            with urllib.request.urlopen(f"{url}/metrics") as response:
                response.read()

    with ThreadPoolExecutor(1) as thread:
        scraping = thread.submit(scrape)
        try:
            yield
        finally:
            is_done.set()
        scraping.result()


def _flags(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif values := value if isinstance(value, list | tuple) else [value]:
            yield from (f"--{flag}", *map(str, values))
