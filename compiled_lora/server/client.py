"""The HTTP process's handle on the engine's."""

import asyncio
import atexit
import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection
from typing import Any

from ..errors import RankError
from .messages import ApiError, Call, Job, Progress, Reply, Setup

_DEAD = "the engine has died; the server's log has the cause"


def _run_worker(setup: Setup, connection: Connection) -> None:
    # A signal to the whole group must leave the engine running while the server drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("compiled_lora").setLevel(logging.INFO)
    from .worker import Worker

    try:
        worker = Worker(setup, connection)
    except (ApiError, RankError, ValueError, OSError) as error:
        connection.send(Reply(0, ApiError(400, getattr(error, "message", str(error)))))
        return
    try:
        worker.run()
    except Exception:
        traceback.print_exc()
    finally:
        # Threads may be waiting for a step that will not come, so they are not joined.
        atexit._run_exitfuncs()
        os._exit(0)


class Stream:
    """A job that the engine has accepted. It holds its place in the queue until it is closed."""

    def __init__(self, number: int, job: Job) -> None:
        self.number, self.job = number, job
        self.prompts: list[tuple[int, str]] = []
        self.unfinished = self.sequences = len(job.prompts) * job.params.n
        self.events: asyncio.Queue[Progress | ApiError] = asyncio.Queue()

    async def progress(self) -> AsyncIterator[Progress]:
        while self.unfinished:
            if isinstance(event := await self.events.get(), ApiError):
                raise event
            for delta in event.deltas:
                if delta.finish_reason == "error":
                    raise ApiError(500, str(delta.stop_reason))
                self.unfinished -= delta.finish_reason is not None
            yield event


class EngineClient:
    def __init__(self, setup: Setup, most_sequences: int) -> None:
        """Returns once the engine is ready."""
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_run_worker, args=(setup, theirs))
        self._process.start()
        theirs.close()
        self._numbers, self._room = itertools.count(1), most_sequences
        self._most_sequences = most_sequences
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._streams: dict[int, Stream] = {}
        self.is_alive = True
        try:
            ready = self._connection.recv().value
        except EOFError:
            raise ValueError("the engine died while it started") from None
        except BaseException:
            self._process.kill()
            raise
        if isinstance(ready, ApiError):
            raise ValueError(ready.message)
        self.max_model_len: int = ready

    def listen(self, on_death: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def read() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                with contextlib.suppress(EOFError, OSError):
                    while True:
                        loop.call_soon_threadsafe(self._deliver, self._connection.recv())
                loop.call_soon_threadsafe(self._fail_all, on_death)

        threading.Thread(target=read, daemon=True).start()

    async def call(self, method: str, *arguments: Any, number: int | None = None) -> Any:
        number = number or next(self._numbers)
        self._send(Call(number, method, arguments))
        self._replies[number] = asyncio.get_running_loop().create_future()
        if isinstance(value := await self._replies[number], ApiError):
            raise value
        return value

    async def open(self, job: Job) -> Stream:
        stream = Stream(next(self._numbers), job)
        if stream.sequences > self._most_sequences:
            raise ApiError(400, f"a request may ask for {self._most_sequences} answers", "prompt")
        if stream.sequences > self._room:
            raise ApiError(429, "the queue is full: try again later")
        self._room -= stream.sequences
        self._streams[stream.number] = stream
        starting = asyncio.create_task(self._start(stream))
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            # An abort that came before the start would find nothing to abort.
            starting.add_done_callback(lambda task: task.exception())
            starting.add_done_callback(lambda _: self.close(stream))
            raise
        return stream

    async def _start(self, stream: Stream) -> None:
        try:
            stream.prompts = await self.call("generate", stream.job, number=stream.number)
        except ApiError:
            stream.unfinished = 0
            self.close(stream)
            raise

    def close(self, stream: Stream) -> None:
        """Aborts what has not finished. Closing twice is harmless."""
        if self._streams.pop(stream.number, None):
            self._room += stream.sequences
            stream.events.put_nowait(ApiError(499, "the client has gone"))
            if stream.unfinished:
                with contextlib.suppress(ApiError):
                    arguments = (stream.number, len(stream.job.prompts))
                    self._send(Call(next(self._numbers), "abort", arguments))

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(None)
        self._process.join(10)
        self._process.kill()

    def _send(self, call: Call) -> None:
        try:
            self._connection.send(call)
        except OSError:
            raise ApiError(503, _DEAD) from None

    def _deliver(self, message: Reply | list[Progress]) -> None:
        if isinstance(message, Reply):
            if (future := self._replies.pop(message.number, None)) and not future.done():
                future.set_result(message.value)
            return
        for progress in message:
            if stream := self._streams.get(progress.number):
                stream.events.put_nowait(progress)

    def _fail_all(self, on_death: Callable[[], None]) -> None:
        self.is_alive = False
        self._connection.close()
        for number in list(self._replies):
            self._deliver(Reply(number, ApiError(503, _DEAD)))
        for stream in self._streams.values():
            stream.events.put_nowait(ApiError(503, _DEAD))
        on_death()
