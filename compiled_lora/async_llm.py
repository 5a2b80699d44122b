"""The asyncio interface: requests come and go at any time, and each streams its output."""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Self, TypeVar, cast

from .api.config import EngineConfig
from .api.lora_request import LoRAChoice, LoRARequest, parts_of
from .api.outputs import (
    AnyRequestOutput,
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
)
from .api.pooling_params import PoolingParams, PoolingType
from .api.prompt_lists import PoolingPrompts, each_pooling_prompt, requests_for
from .api.request import Prompt, Request
from .api.sampling_params import SamplingParams
from .api.stats import CompileStats
from .engine.loop import EngineLoop
from .engine.start import start_core
from .engine.suspension import Change, PauseMode
from .errors import RequestError
from .utils.lanes import Lanes

if TYPE_CHECKING:
    from .engine.core import EngineCore
    from .engine.request_state import RequestState
    from .model.hf.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_MAX_PREPARING = 64
_MAX_PREPARING_FOR_A_MIX = 4
"""Requests that may tokenise or read adapters at once: those of a slow one hold up no others."""


class AsyncLLM:
    """A model that serves LoRA adapters to asyncio tasks. It takes the settings of `LLM`.

    The engine steps on a thread of its own, and nothing but the constructor blocks the event loop.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        self.compile_stats = CompileStats()
        core = start_core(EngineConfig.from_arguments(model, settings), self.compile_stats)
        self._submitted: dict[str, Future[list[RequestState]]] = {}
        """By id, each open request, once it has been prepared and handed to the loop."""
        self._pooling_ids = map("pooling-{}".format, itertools.count())
        self._router = _OutputRouter(core)
        self._loop = self._router.loop
        self._preparers = Lanes(_MAX_PREPARING_FOR_A_MIX, _MAX_PREPARING)
        self._thread = threading.Thread(
            target=_run,
            args=(self._router, self._preparers),
            name="compiled_lora-step",
            daemon=True,
        )
        self._thread.start()
        # This also runs when the object is dropped, or Python exits.
        self._stop = weakref.finalize(self, _stop, self._loop, self._thread)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRAChoice = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield a request's output, whole so far, as it grows. The last one is `finished`.

        A reader that falls behind skips to the newest. Cancelling it aborts the request.
        """
        if request_id in self._submitted:
            raise RequestError(f"request {request_id!r} is already running", "request_id")
        stream = _OutputStream()
        request = Request(request_id, prompt, sampling_params, lora_request)
        submitted = self._start([request], [stream])
        self._submitted[request_id] = submitted
        try:
            await asyncio.wrap_future(submitted)
            while not (output := await stream.newest()).finished:
                yield cast(RequestOutput, output)
        except BaseException:
            submitted.add_done_callback(self._abort)
            raise
        finally:
            if self._submitted.get(request_id) is submitted:
                del self._submitted[request_id]
        yield cast(RequestOutput, output)

    async def classify(
        self, prompts: PoolingPrompts, *, lora_request: LoRAChoice | Sequence[LoRAChoice] = None
    ) -> list[ClassificationRequestOutput]:
        """`LLM.classify`, in the same steps as all else. Cancelling it aborts its requests."""
        outputs = await self._pool(prompts, PoolingParams("classify"), lora_request)
        return cast(list[ClassificationRequestOutput], outputs)

    async def embed(
        self,
        prompts: PoolingPrompts,
        *,
        lora_request: LoRAChoice | Sequence[LoRAChoice] = None,
        pooling: PoolingType = "last",
        normalize: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """`LLM.embed`, likewise."""
        params = PoolingParams("embed", pooling, normalize)
        return cast(list[EmbeddingRequestOutput], await self._pool(prompts, params, lora_request))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests, each with a last output that says "abort". Unknown ids are passed over."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            if submitted := self._submitted.pop(each, None):
                submitted.add_done_callback(self._abort)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now. Returns False if its id is known, so nothing was read."""
        own_lane = object()
        adding = self._in_thread(own_lane, self._loop.add_lora, lora_request)
        return await asyncio.wrap_future(adding)

    async def remove_lora(self, lora_id: int) -> bool:
        """Forget an id, if it is known. Its memory is freed when its last request has ended."""
        return self._loop.remove_lora(lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        """Keep an adapter on the device and in host memory until it is removed."""
        return self._loop.pin_lora(lora_id)

    async def list_loras(self) -> set[int]:
        return self._loop.list_loras()

    async def pause_generation(
        self,
        *,
        mode: PauseMode = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """Stop stepping, once `mode` has seen to the open requests. New ones wait."""
        mode = "wait" if wait_for_inflight_requests else mode
        await self._change(self._loop.suspension.pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        await self._change(self._loop.suspension.resume())

    async def is_paused(self) -> bool:
        return self._loop.suspension.is_paused

    async def sleep(self, level: int = 1, mode: PauseMode = "keep") -> None:
        """Free the device's memory. Open requests go on after `wake_up`, unless `mode` ends them.

        New ones are refused meanwhile, or wait if the engine is paused too.
        """
        await self._change(self._loop.suspension.sleep(level, mode))

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take the memory back: all of it, or its "weights" or its "kv_cache"."""
        await self._change(self._loop.suspension.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self._loop.suspension.is_sleeping

    async def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Running requests are recomputed, so it always succeeds."""
        await self._change(self._loop.suspension.reset_prefix_cache())
        return True

    def get_tokenizer(self) -> "Tokenizer":
        return self._loop.core.get_tokenizer()

    async def close(self) -> None:
        """Abort the open requests, and free the model's memory. Closing twice is harmless."""
        self._loop.stop()
        await asyncio.to_thread(self._thread.join)
        self._stop.detach()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _in_thread(
        self, lane: Hashable, function: Callable[..., _T], *arguments: object
    ) -> "Future[_T]":
        self._loop.check_running()
        return self._preparers.submit(lane, function, *arguments)

    async def _change(self, change: Change) -> None:
        await asyncio.wrap_future(self._loop.change(change))

    async def _pool(
        self,
        prompts: PoolingPrompts,
        params: PoolingParams,
        lora_request: LoRAChoice | Sequence[LoRAChoice],
    ) -> list[AnyRequestOutput]:
        requests = requests_for(
            each_pooling_prompt(prompts), params, lora_request, self._pooling_ids
        )
        streams = [_OutputStream() for _ in requests]
        submitted = self._start(requests, streams)
        try:
            await asyncio.wrap_future(submitted)
            return [await stream.newest() for stream in streams]
        except BaseException:
            submitted.add_done_callback(self._abort)
            raise

    def _start(
        self, requests: Sequence[Request], streams: Sequence["_OutputStream"]
    ) -> "Future[list[RequestState]]":
        """Prepare and submit requests, in the lane of their adapters."""
        parts = (part for request in requests for part in parts_of(request.lora_request))
        lane = frozenset(part.lora.lora_int_id for part in parts)
        return self._in_thread(lane, self._submit, requests, streams)

    def _submit(
        self, requests: Sequence[Request], streams: Sequence["_OutputStream"]
    ) -> list["RequestState"]:
        prepared = self._loop.prepare(requests)
        self._router.streams.update(zip(prepared, streams, strict=True))
        self._loop.submit(prepared)
        return prepared

    def _abort(self, submitted: "Future[list[RequestState]]") -> None:
        if not submitted.cancelled() and submitted.exception() is None:
            self._loop.abort(submitted.result())


class _OutputStream:
    """Hands one request's newest output to the task that reads it."""

    def __init__(self) -> None:
        self.event_loop = asyncio.get_running_loop()
        self._newest: AnyRequestOutput | Exception = RuntimeError("there is no output yet")
        self._has_news = asyncio.Event()

    def put(self, output: AnyRequestOutput | Exception) -> None:
        self._newest = output
        self._has_news.set()

    async def newest(self) -> AnyRequestOutput:
        await self._has_news.wait()
        self._has_news.clear()
        if isinstance(self._newest, Exception):
            raise self._newest
        return self._newest


class _OutputRouter:
    """Carries outputs from the thread that steps to their streams, with one wake-up a step."""

    def __init__(self, core: "EngineCore") -> None:
        self.loop = EngineLoop(core, self._deliver)
        self.streams: dict[RequestState, _OutputStream] = {}

    def _deliver(self, requests: Sequence["RequestState"]) -> None:
        outputs = {self.streams[request]: self.loop.output(request) for request in requests}
        for request in requests:
            if request.finished:
                del self.streams[request]
        _put_soon(outputs)

    def fail_all(self, error: Exception) -> None:
        """The last resort, if the loop has died without being able to build the last outputs."""
        _put_soon(dict.fromkeys(list(self.streams.values()), error))


def _put_soon(outputs: Mapping[_OutputStream, AnyRequestOutput | Exception]) -> None:
    def put(event_loop: asyncio.AbstractEventLoop) -> None:
        for stream, output in outputs.items():
            if stream.event_loop is event_loop:
                stream.put(output)

    for event_loop in {stream.event_loop for stream in outputs}:
        with contextlib.suppress(RuntimeError):  # it has closed, so nobody is reading
            event_loop.call_soon_threadsafe(put, event_loop)


def _run(router: _OutputRouter, preparers: Lanes) -> None:
    try:
        router.loop.run()
    except Exception as error:
        logger.exception("the engine has died")
        router.fail_all(error)
    finally:
        preparers.shutdown()  # they may still be reading the model's weights
        router.loop.core.close()


def _stop(loop: EngineLoop, thread: threading.Thread) -> None:
    loop.stop()
    if thread is not threading.current_thread() and not threading.main_thread().is_alive():
        thread.join()  # Python is exiting, and would kill the thread in the middle of a step
