"""One engine as a Ray Serve replica. Ray's multiplexing decides which adapters it holds."""

import asyncio
import contextlib
import json
import os
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Final, NamedTuple

from ray import serve

from .backend import JobStream
from .engine_client import EngineClient
from .messages import ApiError, Job, Progress, PromptInfo, ServingConfig

MAX_ADAPTERS: Final = 1024
"""Most adapters on one replica. Beyond that, the least recently used is unloaded."""


class AdapterVersion(NamedTuple):
    """All that a replica needs to load an adapter, and so its id for multiplexing."""

    name: str
    path: str
    version: int
    """Rises with each load. Every replica starts with the adapters of version 0."""

    @property
    def model_id(self) -> str:
        return json.dumps(self)


class _Held:
    """Keeps an adapter loaded for as long as Ray, or a request, refers to it."""


class Replica:
    """An engine and its adapters. It returns errors, since Ray logs a raised one as a fault."""

    async def __init__(self, config: ServingConfig, max_sequences: int) -> None:  # type: ignore[misc]
        self._engine = await asyncio.to_thread(EngineClient, config, max_sequences)
        # Ray replaces a replica that has gone, and stops sending it requests at once.
        self._engine.listen(on_death=lambda: os._exit(1))
        self._versions = dict.fromkeys(config.adapters, 0)
        self._loop = asyncio.get_running_loop()

    async def max_model_len(self) -> int:
        return self._engine.max_model_len

    async def metrics(self) -> tuple[str, bytes]:
        return serve.get_replica_context().replica_id.unique_id, await self._engine.metrics()

    async def load(self, adapter: AdapterVersion) -> ApiError | None:
        try:
            await self._hold(adapter.model_id)
        except ApiError as error:
            return error
        return None

    async def unload(self, adapter: AdapterVersion) -> None:
        if self._versions.get(adapter.name, adapter.version + 1) <= adapter.version:
            del self._versions[adapter.name]
            with contextlib.suppress(ApiError):
                await self._engine.unload_adapter(adapter.name)

    async def generate(
        self, job: Job, adapters: Sequence[AdapterVersion]
    ) -> AsyncIterator[Sequence[PromptInfo] | Progress | ApiError]:
        """Run a job. Yields its prompts and then its progress, or an error."""
        stream: JobStream | None = None
        try:
            held = [await self._hold(adapter.model_id) for adapter in adapters]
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

    @serve.multiplexed(max_num_models_per_replica=MAX_ADAPTERS)
    async def _hold(self, model_id: str) -> _Held:
        adapter = AdapterVersion(*json.loads(model_id))
        held = _Held()
        if adapter.version > self._versions.get(adapter.name, -1):
            await self._engine.load_adapter(adapter.name, adapter.path, inplace=True)
            self._versions[adapter.name] = adapter.version
            weakref.finalize(held, self._unload_soon, adapter).atexit = False
        return held

    def _unload_soon(self, adapter: AdapterVersion) -> None:
        asyncio.run_coroutine_threadsafe(self.unload(adapter), self._loop)
