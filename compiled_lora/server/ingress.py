"""The HTTP routes in front of Ray Serve's replicas. It knows adapters by name, and no weights."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException

from .app import make_app
from .client import Stream
from .messages import ApiError, Front, Job, Setup
from .replica import Source

_PATIENCE = 5
"""Seconds for every replica to answer a broadcast."""


class Ingress:
    """An `app.Backend`."""

    is_alive = True

    async def __init__(self, replicas: Any, setup: Setup, front: Front) -> None:  # type: ignore[misc]
        self._replicas, self._setup = replicas, setup
        self._sources = {name: Source(name, path, 0) for name, path in setup.adapters}
        self._relays: dict[Stream, asyncio.Task[None]] = {}
        self._changing, self._last_unload = asyncio.Lock(), time.time_ns()
        self.max_model_len: int = await replicas.describe.remote()
        self._app = make_app(self, setup, front)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self, f"_{method}")(*arguments)

    async def open(self, job: Job) -> Stream:
        named = [] if job.model in self._setup.model_names else [(job.model, "model")]
        named += [(name, "adapters") for name, _ in job.mix]
        sources = [self._find(name, param) for name, param in named]
        events = self._holder_of(*sources[:1]).options(stream=True).generate.remote(job, sources)
        stream = Stream(0, job)
        self._relays[stream] = asyncio.create_task(_relay(events, stream))
        try:
            first: Any = await stream.events.get()
            if isinstance(first, ApiError):
                raise first
        except BaseException:
            self.close(stream)
            raise
        stream.prompts = first
        for source in sources:
            if source.version == self._last_unload:
                self._sources.setdefault(source.name, source)
        return stream

    def close(self, stream: Stream) -> None:
        if relay := self._relays.pop(stream, None):
            relay.cancel()
            stream.events.put_nowait(ApiError(499, "the client has gone"))

    def _holder_of(self, source: Source | None = None) -> Any:
        return self._replicas.options(multiplexed_model_id=source.model_id if source else "")

    def _find(self, name: str, param: str) -> Source:
        """Whether the root has an adapter shows when a replica tries to load it."""
        if name in self._sources:
            return self._sources[name]
        if not self._setup.lora_root or name.startswith("/"):
            raise ApiError(404, f"no model or adapter is named {name!r}", param)
        return Source(name, name, self._last_unload)

    async def _load(self, name: str, path: str, inplace: bool) -> None:
        """One replica checks it now, and others load it when they are first sent it."""
        async with self._changing:
            if name in self._sources and not inplace:
                advice = "set load_inplace to replace it"
                raise ApiError(400, f"the name {name!r} is taken: {advice}", "lora_name")
            source = Source(name, path, time.time_ns())
            try:
                error = await self._holder_of(source).load.remote(source)
            except (RayError, RayServeException) as fault:
                error = _as_api_error(fault)
            if error:
                raise error
            self._sources[name] = source

    async def _unload(self, name: str) -> None:
        async with self._changing:
            if (source := self._sources.pop(name, None)) is None:
                raise ApiError(404, f"no adapter is named {name!r}", "lora_name")
            self._last_unload = time.time_ns()
            await self._ask_all("unload", source)

    async def _adapters(self) -> dict[str, str]:
        return {name: source.path for name, source in self._sources.items()}

    async def _metrics(self) -> bytes:
        families = list(_labelled(await self._ask_all("metrics")))
        registry: Any = SimpleNamespace(collect=lambda: families)
        return generate_latest(registry)

    async def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of the replicas that live."""
        response = self._replicas.broadcast(method, *arguments)
        answers = await response.results_async(timeout_s=_PATIENCE, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]


async def _relay(events: Any, stream: Stream) -> None:
    try:
        async for event in events:
            stream.events.put_nowait(event)
    except (RayError, RayServeException) as fault:
        stream.events.put_nowait(_as_api_error(fault))
    except asyncio.CancelledError:
        if stream.unfinished:
            events.cancel()
        raise


def _as_api_error(fault: Exception) -> ApiError:
    if isinstance(fault, BackPressureError):
        return ApiError(429, "the queue is full: try again later")
    return ApiError(503, f"the request's replica was lost ({type(fault).__name__}): try again")


def _labelled(reports: Sequence[tuple[str, bytes]]) -> Iterator[Metric]:
    merged: dict[str, Metric] = {}
    for replica, report in reports:
        for family in text_string_to_metric_families(report.decode()):
            samples = [s._replace(labels={**s.labels, "replica": replica}) for s in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += samples
    yield from merged.values()
