"""Drives an OpenAI-compatible server, and times each token."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np

from ..errors import ConfigError


class Planned(NamedTuple):
    """A request to send."""

    due: float
    """Seconds since the run began."""
    model: str
    prompt: Sequence[int]
    max_tokens: int


class Traffic(NamedTuple):
    """Describes a random load: how many requests, how fast, and how long."""

    requests: int
    rate: float | None
    input_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    vocab_size: int
    zipf: bool
    seed: int

    def plan(self, models: Sequence[str]) -> Iterator[Planned]:
        rng = random.Random(self.seed)
        due = 0.0
        weights = [1 / rank if self.zipf else 1 for rank in range(1, len(models) + 1)]
        for _ in range(self.requests):
            model = rng.choices(models, weights)[0]
            prompt = rng.choices(range(self.vocab_size), k=rng.randint(*self.input_tokens))
            yield Planned(due, model, prompt, rng.randint(*self.output_tokens))
            due += rng.expovariate(self.rate) if self.rate else 0


@dataclass
class Record:
    """What came of one request. Times are seconds since the run began."""

    model: str
    sent: float = 0.0
    chunks: list[float] = field(default_factory=list)
    output_tokens: int = 0
    error: str | None = None


def run(
    url: str, key: str | None, plan: Callable[[Sequence[str]], Iterable[Planned]]
) -> list[Record]:
    """Send the requests that `plan` makes, given the models that the server lists."""
    return asyncio.run(_run(url.rstrip("/").removesuffix("/v1"), key, plan))


async def _run(
    url: str, key: str | None, plan: Callable[[Sequence[str]], Iterable[Planned]]
) -> list[Record]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"} if key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
    ) as session:
        try:
            async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
                models = [card["id"] for card in (await response.json())["data"]]
        except aiohttp.ClientError as error:
            raise ConfigError(f"{url} does not list its models: {error}") from error
        planned = list(plan(models))
        route = f"{url}/v1/completions"
        began = time.perf_counter()
        return await asyncio.gather(*(_send(session, route, began, each) for each in planned))


async def _send(session: aiohttp.ClientSession, url: str, began: float, request: Planned) -> Record:
    body = {
        "model": request.model,
        "prompt": request.prompt,
        "max_tokens": request.max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    await asyncio.sleep(began + request.due - time.perf_counter())
    record = Record(request.model, time.perf_counter() - began)
    try:
        async with session.post(url, json=body) as response:
            if response.status != 200:
                raise ValueError(f"{response.status} {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if "error" in event:
                        raise ValueError(event["error"])
                    record.chunks += [time.perf_counter() - began] * bool(event.get("choices"))
                    record.output_tokens = (event.get("usage") or {}).get("completion_tokens", 0)
        if not record.chunks or not record.output_tokens:
            raise ValueError("the stream ended without its tokens or its usage")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        record.error = str(error) or type(error).__name__
    return record


def summarise(records: Sequence[Record]) -> dict[str, float]:
    """Throughput, and percentiles of each latency."""
    done = [record for record in records if not record.error]
    summary: dict[str, float] = {"completed": len(done), "failed": len(records) - len(done)}
    if not done:
        return summary
    seconds = summary["seconds"] = max(record.chunks[-1] for record in done)
    summary["requests a second"] = len(done) / seconds
    summary["output tokens a second"] = sum(record.output_tokens for record in done) / seconds
    for name, times in {
        "first token": [record.chunks[0] - record.sent for record in done],
        "between tokens": [b - a for record in done for a, b in itertools.pairwise(record.chunks)],
        "whole request": [record.chunks[-1] - record.sent for record in done],
    }.items():
        for percent in (50, 90, 99) if times else ():
            summary[f"{name} p{percent} ms"] = 1e3 * float(np.percentile(times, percent))
    return summary


def plot(records: Sequence[Record], path: Path) -> None:
    """Draw each request's timeline."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    models = list(dict.fromkeys(record.model for record in records))
    for row, record in enumerate(records):
        if record.error:
            axes.plot(record.sent, row, "rx")
        else:
            axes.hlines(row, record.sent, record.chunks[0], "lightgrey")
            axes.hlines(
                row, record.chunks[0], record.chunks[-1], f"C{models.index(record.model) % 10}"
            )
    title = "Grey: before the first token. Colour: generating, by model. Cross: failed."
    axes.set(xlabel="seconds", ylabel="request", title=title)
    figure.savefig(path)
