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
from .config import ServingConfig
from .engine_client import EngineClient
from .messages import ApiError, Job, NamedAdapter, Progress, PromptInfo, Ready, TokenizerQuery
from .monitoring.exposition import with_replica

MAX_ADAPTERS: Final = 1024
"""Most adapters on one replica. Beyond that, the least recently used is unloaded."""


class AdapterVersion(NamedTuple):
    """All that a replica needs to load an adapter, and so its id for multiplexing."""

    name: str
    path: str | None
    """None if it follows the folder of its name under --lora-root."""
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
        self._held: weakref.WeakValueDictionary[AdapterVersion, _Held]
        self._held = weakref.WeakValueDictionary()
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._loop = asyncio.get_running_loop()

    async def describe(self) -> Ready:
        return Ready(self._engine.max_model_len, self._engine.sampling_defaults)

    async def metrics(self) -> bytes:
        replica = serve.get_replica_context().replica_id.unique_id
        return with_replica(await self._engine.metrics(), replica)

    async def load(self, adapter: AdapterVersion) -> ApiError | None:
        try:
            await self._acquire(adapter, "lora_name")
        except ApiError as error:
            return error
        return None

    async def unload(self, adapter: AdapterVersion) -> None:
        async with self._lock_for(adapter):
            await self._unload(adapter)

    async def generate(
        self, job: Job, adapters: Sequence[AdapterVersion]
    ) -> AsyncIterator[Sequence[PromptInfo] | Progress | ApiError]:
        """Run a job. Yields its prompts and then its progress, or an error."""
        stream: JobStream | None = None
        try:
            async with self._holding(adapters, job.adapters):
                stream = await self._engine.open(job)
            yield stream.prompts
            async for progress in stream.progress():
                yield progress
        except ApiError as error:
            yield error
        finally:
            if stream:
                self._engine.close(stream)

    async def ask_tokenizer(
        self, query: TokenizerQuery, adapters: Sequence[AdapterVersion]
    ) -> object:
        """The engine's answer, or an ApiError."""
        try:
            async with self._holding(adapters, query.adapters):
                return await self._engine.ask_tokenizer(query)
        except ApiError as error:
            return error

    @contextlib.asynccontextmanager
    async def _holding(
        self, adapters: Sequence[AdapterVersion], named: Sequence[NamedAdapter]
    ) -> AsyncIterator[None]:
        """Keep a request's adapters loaded for the block."""
        pairs = zip(adapters, named, strict=True)
        held = [await self._acquire(adapter, each.param) for adapter, each in pairs]
        yield
        del held

    async def _acquire(self, adapter: AdapterVersion, param: str) -> _Held:
        """Load an adapter, unless this version or a later one is loaded, and tell Ray of it."""
        async with self._lock_for(adapter):
            if adapter.version > self._versions.get(adapter.name, -1):
                if adapter.path is None:
                    await self._engine.follow_adapter(adapter.name, param)
                else:
                    await self._engine.load_adapter(adapter.name, adapter.path, inplace=True)
                self._versions[adapter.name] = adapter.version
            if (held := self._held.get(adapter)) is None:
                held = self._held[adapter] = _Held()
                if adapter.version:
                    weakref.finalize(held, self._release_soon, adapter).atexit = False
        await self._hold(adapter.model_id)
        return held

    @serve.multiplexed(max_num_models_per_replica=MAX_ADAPTERS)
    async def _hold(self, model_id: str) -> _Held:
        """Ray runs one of these at a time, so it only hands over what has been loaded."""
        return self._held[AdapterVersion(*json.loads(model_id))]

    def _release_soon(self, adapter: AdapterVersion) -> None:
        asyncio.run_coroutine_threadsafe(self._release(adapter), self._loop)

    async def _release(self, adapter: AdapterVersion) -> None:
        async with self._lock_for(adapter):
            if adapter not in self._held:  # or a request has come for it meanwhile
                await self._unload(adapter)

    async def _unload(self, adapter: AdapterVersion) -> None:
        if self._versions.get(adapter.name, adapter.version + 1) <= adapter.version:
            del self._versions[adapter.name]
            with contextlib.suppress(ApiError):
                await self._engine.unload_adapter(adapter.name)

    def _lock_for(self, adapter: AdapterVersion) -> asyncio.Lock:
        return self._locks.setdefault(adapter.name, asyncio.Lock())
