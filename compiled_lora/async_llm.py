"""The asyncio interface: requests come and go at any time, and each streams its output."""

import asyncio
import contextlib
import logging
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Self, TypeVar

from .api.config import EngineConfig
from .api.lora_request import LoRAChoice, LoRARequest, parts_of
from .api.outputs import RequestOutput
from .api.request import Prompt, Request
from .api.sampling_params import SamplingParams
from .api.stats import CompileStats
from .engine.loop import EngineLoop, start_core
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
        self._submitted: dict[str, Future[RequestState]] = {}
        """By id, each open request, once it has been prepared and handed to the loop."""
        self._router = _OutputRouter(core)
        self._loop = self._router.loop
        self._preparers = Lanes(_MAX_PREPARING_FOR_A_MIX, _MAX_PREPARING)
        arguments = (self._loop, self._router, self._preparers)
        self._thread = threading.Thread(
            target=_run, args=arguments, name="compiled_lora-step", daemon=True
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
        lane = tuple(part.lora.lora_int_id for part in parts_of(lora_request))
        submitted = self._in_thread(lane, self._submit, request, stream)
        self._submitted[request_id] = submitted
        try:
            await asyncio.wrap_future(submitted)
            while not (output := await stream.newest()).finished:
                yield output
        except BaseException:
            submitted.add_done_callback(self._abort)
            raise
        finally:
            if self._submitted.get(request_id) is submitted:
                del self._submitted[request_id]
        yield output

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

    def _submit(self, request: Request, stream: "_OutputStream") -> "RequestState":
        (prepared,) = self._loop.prepare([request])
        self._router.streams[prepared] = stream
        self._loop.submit([prepared])
        return prepared

    def _abort(self, submitted: "Future[RequestState]") -> None:
        if not submitted.cancelled() and submitted.exception() is None:
            self._loop.abort([submitted.result()])


class _OutputStream:
    """Hands one request's newest output to the task that reads it."""

    def __init__(self) -> None:
        self.event_loop = asyncio.get_running_loop()
        self._newest: RequestOutput | Exception = RuntimeError("there is no output yet")
        self._has_news = asyncio.Event()

    def put(self, output: RequestOutput | Exception) -> None:
        self._newest = output
        self._has_news.set()

    async def newest(self) -> RequestOutput:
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


def _put_soon(outputs: Mapping[_OutputStream, RequestOutput | Exception]) -> None:
    def put(event_loop: asyncio.AbstractEventLoop) -> None:
        for stream, output in outputs.items():
            if stream.event_loop is event_loop:
                stream.put(output)

    for event_loop in {stream.event_loop for stream in outputs}:
        with contextlib.suppress(RuntimeError):  # it has closed, so nobody is reading
            event_loop.call_soon_threadsafe(put, event_loop)


def _run(loop: EngineLoop, router: _OutputRouter, preparers: Lanes) -> None:
    try:
        loop.run()
    except Exception as error:
        logger.exception("the engine has died")
        router.fail_all(error)
    finally:
        preparers.shutdown()  # they may still be reading the model's weights
        loop.core.close()


def _stop(loop: EngineLoop, thread: threading.Thread) -> None:
    loop.stop()
    if thread is not threading.current_thread() and not threading.main_thread().is_alive():
        thread.join()  # Python is exiting, and would kill the thread in the middle of a step
