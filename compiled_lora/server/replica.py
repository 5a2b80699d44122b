"""One engine as a Ray Serve replica. Ray's multiplexing decides which adapters it holds."""

import asyncio
import contextlib
import json
import os
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Any, Final, NamedTuple

from ray import serve

from .client import EngineClient, Stream
from .messages import ApiError, Job, Setup

MOST_ADAPTERS: Final = 1024
"""On one replica. Beyond that, the least recently used is unloaded."""


class Source(NamedTuple):
    """All that a replica needs to load an adapter, and so its id for multiplexing."""

    name: str
    path: str
    version: int
    """Rises with each load. Every replica starts with the adapters of version 0."""

    @property
    def model_id(self) -> str:
        return json.dumps(self)


class _Held:
    """An adapter stays loaded for as long as Ray, or a request, refers to this."""


class Replica:
    """Errors are returned and not raised, since Ray would log each as a fault."""

    async def __init__(self, setup: Setup, most_sequences: int) -> None:  # type: ignore[misc]
        self._engine = await asyncio.to_thread(EngineClient, setup, most_sequences)
        # Ray replaces a replica that has gone, and stops sending it requests at once.
        self._engine.listen(on_death=lambda: os._exit(1))
        self._versions = {name: 0 for name, _ in setup.adapters}
        self._loop = asyncio.get_running_loop()

    async def describe(self) -> int:
        return self._engine.max_model_len

    async def metrics(self) -> tuple[str, bytes]:
        return serve.get_replica_context().replica_id.unique_id, await self._engine.call("metrics")

    async def load(self, source: Source) -> ApiError | None:
        try:
            await self._hold(source.model_id)
        except ApiError as error:
            return error
        return None

    async def unload(self, source: Source) -> None:
        if self._versions.get(source.name, source.version + 1) <= source.version:
            del self._versions[source.name]
            with contextlib.suppress(ApiError):
                await self._engine.call("unload", source.name)

    async def generate(self, job: Job, sources: Sequence[Source]) -> AsyncIterator[Any]:
        """Yields the stream's prompts, and then its progress."""
        stream: Stream | None = None
        try:
            held = [await self._hold(source.model_id) for source in sources]
            stream = await self._engine.open(job)
            del held
            yield stream.prompts
            async for progress in stream.progress():
                yield progress
        except ApiError as error:
            yield error
        finally:
            if stream:
                self._engine.close(stream)

    @serve.multiplexed(max_num_models_per_replica=MOST_ADAPTERS)
    async def _hold(self, model_id: str) -> _Held:
        source, held = Source(*json.loads(model_id)), _Held()
        if source.version > self._versions.get(source.name, -1):
            await self._engine.call("load", source.name, source.path, True)
            self._versions[source.name] = source.version
            weakref.finalize(held, self._unload_soon, source).atexit = False
        return held

    def _unload_soon(self, source: Source) -> None:
        asyncio.run_coroutine_threadsafe(self.unload(source), self._loop)
