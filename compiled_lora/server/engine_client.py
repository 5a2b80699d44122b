"""The HTTP process's handle on the engine's."""

import asyncio
import contextlib
import itertools
import multiprocessing
import pickle
import queue
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import cast

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from ..utils.logs import hide_progress_bars_from_files
from ..utils.plural import counted
from .backend import JobStream
from .config import ServingConfig
from .messages import (
    ApiError,
    EngineInfo,
    EngineState,
    Events,
    Failure,
    Job,
    PromptInfo,
    Ready,
    RemoteCall,
    RemoteResult,
    TokenizerQuery,
)
from .monitoring.metrics import engine_metrics

_DEAD = "the engine has died; the server's log has the cause"


class EngineClient:
    """Starts the engine's process, and is the `Backend` that talks to it."""

    def __init__(self, config: ServingConfig, max_sequences: int) -> None:
        """Returns once the engine is ready."""
        hide_progress_bars_from_files()
        self._config = config
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_child_main, args=(config, theirs))
        self._process.start()
        theirs.close()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._write_calls, daemon=True).start()
        self._process_metrics = CollectorRegistry()
        ProcessCollector(pid=lambda: self._process.pid or 0, registry=self._process_metrics)
        self._ids = itertools.count(1)
        self._max_sequences = max_sequences
        self._num_sequences = 0
        self._results: dict[int, asyncio.Future[object]] = {}
        self._streams: dict[int, JobStream] = {}
        self.is_alive = True
        try:
            ready: Ready | Exception = self._connection.recv()
        except EOFError:
            raise ChildProcessError("the engine died while it started") from None
        except BaseException:
            self._process.kill()
            raise
        if isinstance(ready, Exception):
            raise ready
        self.max_model_len = ready.max_model_len
        self.sampling_defaults = ready.sampling_defaults

    def listen(self, on_death: Callable[[], None]) -> None:
        """Start to deliver the engine's messages to the running event loop."""
        loop = asyncio.get_running_loop()

        def read() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                with contextlib.suppress(EOFError, OSError):
                    while True:
                        loop.call_soon_threadsafe(self._deliver, self._connection.recv())
                loop.call_soon_threadsafe(self._fail_all, on_death)

        threading.Thread(target=read, daemon=True).start()

    async def open(self, job: Job) -> JobStream:
        stream = JobStream(next(self._ids), job)
        if stream.num_sequences > self._max_sequences:
            most = counted(self._max_sequences, "answer")
            raise ApiError(400, f"a request may ask for {most}", "prompt")
        await self._find_room(stream)
        self._num_sequences += stream.num_sequences
        self._streams[stream.job_id] = stream
        try:
            stream.prompts = cast(
                list[PromptInfo], await self._call("generate", stream.job_id, job)
            )
        except BaseException:
            self.close(stream)
            raise
        return stream

    def close(self, stream: JobStream) -> None:
        if self._streams.pop(stream.job_id, None):
            self._num_sequences -= stream.num_sequences
            stream.events.put_nowait(ApiError.client_gone())
            if stream.num_unfinished:
                self._send("abort", stream.job_id)

    async def ask_tokenizer(self, query: TokenizerQuery) -> object:
        return await self._call("ask_tokenizer", query)

    async def load_adapter(self, name: str, path: str, inplace: bool) -> None:
        await self._call("load_adapter", name, path, inplace)

    async def follow_adapter(self, name: str, param: str) -> None:
        """Make a name mean its folder under --lora-root, and read that now."""
        await self._call("follow_adapter", name, param)

    async def unload_adapter(self, name: str) -> None:
        await self._call("unload_adapter", name)

    async def list_adapters(self) -> dict[str, str]:
        return cast(dict[str, str], await self._call("list_adapters"))

    async def metrics(self) -> bytes:
        snapshot = pickle.loads(cast(bytes, await self._call("snapshot")))
        return engine_metrics(snapshot, self._config) + generate_latest(self._process_metrics)

    async def change_state(self, name: str, *arguments: object) -> None:
        """Have the change made that this method of `Suspension` builds."""
        await self._call("change_state", name, *arguments)

    async def state(self) -> EngineState:
        return cast(EngineState, await self._call("state"))

    async def describe(self) -> EngineInfo:
        return cast(EngineInfo, await self._call("describe"))

    def fail_jobs(self, error: ApiError) -> None:
        for stream in self._streams.values():
            stream.events.put_nowait(error)

    def stop(self) -> None:
        """End the engine's process."""
        self._outbox.put(pickle.dumps(None))
        self._process.join(10)
        self._process.kill()

    def _has_room(self, stream: JobStream) -> bool:
        return self._num_sequences + stream.num_sequences <= self._max_sequences

    async def _find_room(self, stream: JobStream) -> None:
        if not self._has_room(stream):
            raise ApiError.queue_full()

    async def _call(self, method: str, *arguments: object) -> object:
        if not self.is_alive:
            raise ApiError(503, _DEAD)
        call_id = self._send(method, *arguments)
        self._results[call_id] = asyncio.get_running_loop().create_future()
        value = await self._results[call_id]
        if isinstance(value, ApiError):
            raise value
        return value

    def _send(self, method: str, *arguments: object) -> int:
        call = RemoteCall(next(self._ids), method, arguments)
        self._outbox.put(pickle.dumps(call))
        return call.call_id

    def _write_calls(self) -> None:
        """On a thread, since a large job fills the pipe, and would block the event loop."""
        with contextlib.suppress(OSError):  # the reader tells of the engine's death
            while True:
                self._connection.send_bytes(self._outbox.get())

    def _deliver(self, message: RemoteResult | Events) -> None:
        if isinstance(message, RemoteResult):
            future = self._results.pop(message.call_id, None)
            if future and not future.done():
                future.set_result(message.value)
            return
        for event in message:
            if stream := self._streams.get(event.job_id):
                stream.events.put_nowait(event.error if isinstance(event, Failure) else event)

    def _fail_all(self, on_death: Callable[[], None]) -> None:
        self.is_alive = False
        for call_id in list(self._results):
            self._deliver(RemoteResult(call_id, ApiError(503, _DEAD)))
        self.fail_jobs(ApiError(503, _DEAD))
        on_death()


class WaitingEngineClient(EngineClient):
    """Has jobs wait in turn for room in the queue, as a batch's must, and refuses none for that."""

    def __init__(self, config: ServingConfig, max_sequences: int) -> None:
        super().__init__(config, max_sequences)
        self._turn = asyncio.Lock()
        self._has_closed_one = asyncio.Event()

    def close(self, stream: JobStream) -> None:
        super().close(stream)
        self._has_closed_one.set()

    async def _find_room(self, stream: JobStream) -> None:
        async with self._turn:
            while not self._has_room(stream):
                self._has_closed_one.clear()
                await self._has_closed_one.wait()


def _child_main(config: ServingConfig, connection: Connection) -> None:
    # A signal to the whole group must leave the engine running while the server drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    from .engine_process import run_engine_process

    run_engine_process(config, connection)
