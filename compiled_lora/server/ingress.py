"""The HTTP routes in front of Ray Serve's replicas. It knows adapters by name, and no weights."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Sequence
from typing import Any, cast

from fastapi import FastAPI
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from ..api.adapter_url import check_url
from ..errors import UserError
from .app import make_app
from .backend import JobStream
from .config import HttpConfig, ServingConfig
from .messages import ApiError, Job, NamedAdapter, PromptInfo, Ready, TokenizerQuery
from .monitoring.exposition import merge_pages
from .replica import AdapterVersion
from .roots import open_root
from .roots.base import canonical_name
from .saved_adapters import SavedAdapters

_BROADCAST_SECONDS = 5
"""How long every replica has to answer."""


class Ingress:
    """The `Backend` that sends each job to a replica, by preference one that holds its adapter."""

    is_alive = True

    async def __init__(  # type: ignore[misc]
        self,
        replicas: DeploymentHandle,
        saved: SavedAdapters,
        config: ServingConfig,
        http: HttpConfig,
    ) -> None:
        self._replicas = replicas
        self._saved = saved
        self._adapters = await asyncio.to_thread(saved.read)
        self._base_names = config.model_names
        self._relays: dict[JobStream, asyncio.Task[None]] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._listing_lock = asyncio.Lock()
        self._last_unload = time.time_ns()
        ready: Ready = await replicas.describe.remote()
        self.max_model_len = ready.max_model_len
        self.sampling_defaults = ready.sampling_defaults
        self._root = open_root(config.lora_root) if config.lora_root else None
        self._app = make_app(self, config, http)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def open(self, job: Job) -> JobStream:
        adapters = [self._find(named) for named in job.adapters]
        events = self._holder_of(*adapters[:1]).options(stream=True).generate.remote(job, adapters)
        stream = JobStream(0, job)
        self._relays[stream] = asyncio.create_task(_relay(events, stream))
        try:
            first = await stream.events.get()
            if isinstance(first, ApiError):
                raise first
        except BaseException:
            self.close(stream)
            raise
        stream.prompts = cast(Sequence[PromptInfo], first)
        self._remember(adapters)
        return stream

    def close(self, stream: JobStream) -> None:
        if relay := self._relays.pop(stream, None):
            relay.cancel()
            stream.events.put_nowait(ApiError.client_gone())

    async def ask_tokenizer(self, query: TokenizerQuery) -> object:
        adapters = [self._find(named) for named in query.adapters]
        replica = self._holder_of(*adapters[:1])
        answer = await _answer_of(replica.ask_tokenizer.remote(query, adapters))
        self._remember(adapters)
        return answer

    async def load_adapter(self, name: str, path: str, inplace: bool) -> None:
        """Have one replica check an adapter now. Others load it when they are first sent it."""
        try:
            check_url(path)  # here too, since Ray may log an adapter's id, which holds its path
        except UserError as error:
            raise ApiError.of(error) from None
        async with self._lock_for(name):
            if name in self._adapters and not inplace:
                raise ApiError.name_in_use(name)
            if self._root:
                path = self._root.relative(path) or path  # as /v1/models may show it
            adapter = AdapterVersion(name, path, time.time_ns())
            await _answer_of(self._holder_of(adapter).load.remote(adapter))
            await asyncio.to_thread(self._saved.write, name, adapter)
            self._adapters[name] = adapter

    async def unload_adapter(self, name: str) -> None:
        name = self._key(name)
        async with self._lock_for(name):
            if name not in self._adapters:
                raise ApiError.unknown_adapter(name)
            await asyncio.to_thread(self._saved.write, name, None)
            adapter = self._adapters.pop(name)
            self._last_unload = time.time_ns()
            await self._ask_all("unload", adapter)

    async def list_adapters(self) -> dict[str, str]:
        # Clients may poll a slow root, and must not take the threads that loads need.
        async with self._listing_lock:
            under_root = await asyncio.to_thread(self._root.names) if self._root else []
        named = {name: adapter.path for name, adapter in self._adapters.items() if adapter.path}
        taken = {*named, *self._base_names}
        return named | {name: name for name in under_root if name not in taken}

    async def metrics(self) -> bytes:
        return merge_pages(await self._ask_all("metrics"))

    def _holder_of(self, adapter: AdapterVersion | None = None) -> DeploymentHandle:
        return self._replicas.options(multiplexed_model_id=adapter.model_id if adapter else "")

    def _find(self, named: NamedAdapter) -> AdapterVersion:
        """The adapter of a name. Whether the root has one shows when a replica tries to load it."""
        name = self._key(named.name)
        if name in self._adapters:
            return self._adapters[name]
        if not (self._root and canonical_name(name)):
            raise ApiError.unknown_model(named.name, named.param)
        return AdapterVersion(name, None, self._last_unload)

    def _key(self, name: str) -> str:
        """The one name of all that spell a folder under the root."""
        return name if name in self._adapters or not self._root else canonical_name(name) or name

    def _remember(self, adapters: Sequence[AdapterVersion]) -> None:
        """Note those that a replica has found under the root, so that they can be unloaded."""
        for adapter in adapters:
            if adapter.version == self._last_unload:
                self._adapters.setdefault(adapter.name, adapter)

    def _lock_for(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        """The answers of the replicas that live."""
        response = self._replicas.broadcast(method, *arguments)
        answers = await response.results_async(timeout_s=_BROADCAST_SECONDS, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]


async def _answer_of(call: Awaitable[object]) -> object:
    """What a replica returns. Raises its ApiError, or one for its loss."""
    try:
        answer = await call
    except (RayError, RayServeException) as fault:
        raise _as_api_error(fault) from fault
    if isinstance(answer, ApiError):
        raise answer
    return answer


async def _relay(events: DeploymentResponseGenerator, stream: JobStream) -> None:
    try:
        async for event in events:
            stream.events.put_nowait(event)
    except (RayError, RayServeException) as fault:
        stream.events.put_nowait(_as_api_error(fault))
    except asyncio.CancelledError:
        if stream.num_unfinished:
            events.cancel()
        raise


def _as_api_error(fault: Exception) -> ApiError:
    if isinstance(fault, BackPressureError):
        return ApiError.queue_full()
    return ApiError(503, f"the request's replica was lost ({type(fault).__name__}): try again")
