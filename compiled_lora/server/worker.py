"""The engine's process. One thread steps; others tokenise, read adapters and talk to HTTP's."""

import contextlib
import gc
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, TypeVar

import prometheus_client

from ..config import EngineConfig
from ..llm import start_engine
from ..request import LoRAMix, Request
from ..stats import CompileStats
from .messages import ApiError, Call, Job, Progress, Reply, Setup
from .metrics import Metrics
from .names import Names

if TYPE_CHECKING:
    from ..generation import Generation

logger = logging.getLogger(__name__)

_THREADS = 64
_T = TypeVar("_T")


@dataclass
class _Open:
    number: int
    prompt: int
    job: Job
    arrived: float
    last_token: float | None = None


def _request_id(number: int, prompt: int) -> str:
    return f"{number}-{prompt}"


class Worker:
    def __init__(self, setup: Setup, connection: Connection) -> None:
        config = EngineConfig.from_arguments(setup.model, setup.settings)
        self._engine, self._setup = start_engine(config, CompileStats()), setup
        self._connection = connection
        self._between_steps: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Reply | list[Progress]] = queue.SimpleQueue()
        self._open: dict[str, _Open] = {}
        self._names = Names(setup, self._engine.add_lora, self._remove_soon)
        self._metrics = Metrics(
            setup.model_names[0], self._engine._readings, self._engine._acceptance
        )

    def run(self) -> None:
        """Until the HTTP process sends None, or goes."""
        # A full collection over torch's million objects would stall a step for a third of a second.
        gc.collect()
        gc.freeze()
        for loop in (self._read, self._write):
            threading.Thread(target=loop, daemon=True).start()
        self._outbox.put(Reply(0, self._engine._intake.max_length))
        while True:
            while not (self._engine.has_unfinished_requests() and self._between_steps.empty()):
                if (action := self._next_action()) is None:
                    return
                action()
            if progress := self._step():
                self._outbox.put(progress)

    # The calls, each of which runs on a thread of the pool.

    def generate(self, number: int, job: Job) -> list[tuple[int, str]]:
        """Returns each prompt's token count and, for `echo`, its text."""
        arrived, is_base = time.monotonic(), job.model in self._setup.model_names
        parts = [] if is_base else [(self._names.find(job.model, "model"), 1.0)]
        parts += [(self._names.find(name, "adapters"), scale) for name, scale in job.mix]
        mix = LoRAMix(parts) if parts else None
        requests = [
            Request(_request_id(number, index), prompt, job.params, mix, job.json_schema)
            for index, prompt in enumerate(job.prompts)
        ]
        try:
            generations = self._engine._prepare(requests)
        finally:
            self._names.remove_if_stale([lora for lora, _ in parts])
        prompts = [(g.prompt_length, g.prompt_text() if job.echo else "") for g in generations]

        def start() -> None:
            self._engine._start(generations)
            for index, request in enumerate(requests):
                self._open[request.request_id] = _Open(number, index, job, arrived)

        self._on_step_thread(start)
        return prompts

    def abort(self, _: int, number: int, prompts: int) -> None:
        def abort() -> None:
            ids = [_request_id(number, index) for index in range(prompts)]
            self._engine.abort_request(ids)
            for request_id in ids:
                if entry := self._open.pop(request_id, None):
                    self._metrics.count_finished("abort", entry.job.params.n)

        self._on_step_thread(abort)

    def load(self, _: int, name: str, path: str, inplace: bool) -> None:
        self._names.load(name, path, inplace)
        logger.info("loaded the adapter %r from %r", name, path)

    def unload(self, _: int, name: str) -> None:
        self._names.unload(name)
        logger.info("unloaded the adapter %r", name)

    def adapters(self, _: int) -> dict[str, str]:
        return self._names.listed()

    def metrics(self, _: int) -> bytes:
        return self._on_step_thread(
            lambda: prometheus_client.generate_latest(self._metrics.registry)
        )

    def _next_action(self) -> Callable[[], object] | None:
        """A rank that dies while the server is idle ends the process too."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self._between_steps.get(timeout=1)
            self._engine._executor.check()

    def _step(self) -> list[Progress]:
        advanced, now, progress = self._engine._advance(), time.monotonic(), []
        for generation in advanced:
            entry, is_finished = self._open[generation.request_id], generation.finished
            self._measure(generation, entry, now)
            if is_finished or entry.job.stream:
                progress.append(Progress(entry.number, entry.prompt, generation.take_deltas()))
            if is_finished:
                del self._open[generation.request_id]
        return progress

    def _measure(self, generation: "Generation", entry: _Open, now: float) -> None:
        metrics, previous, entry.last_token = self._metrics, entry.last_token, now
        if previous is None:
            metrics.first_token.observe(now - entry.arrived)
            metrics.prompt_tokens.inc(generation.prompt_length)
            metrics.prefix_queries.inc(generation.prompt_length)
            metrics.prefix_hits.inc(generation.sequences[0].reused or 0)
        else:
            metrics.inter_token.observe(now - previous)
        metrics.generation_tokens.inc(generation.take_token_count())
        if generation.finished:
            metrics.end_to_end.observe(now - entry.arrived)
            for sequence in generation.sequences:
                metrics.count_finished(str(sequence.finish_reason))

    def _remove_soon(self, lora_id: int) -> None:
        self._between_steps.put(lambda: self._engine.remove_lora(lora_id))

    def _on_step_thread(self, action: Callable[[], _T]) -> _T:
        """An error in the action ends the process, as one in a step does."""
        future: Future[_T] = Future()
        self._between_steps.put(lambda: future.set_result(action()))
        return future.result()

    def _answer(self, call: Call) -> None:
        value: Any
        try:
            value = getattr(self, call.method)(call.number, *call.arguments)
        except (ApiError, ValueError) as error:
            value = ApiError(400, str(error)) if isinstance(error, ValueError) else error
            # Whatever the failed call had read is free once its traceback is.
            error.__traceback__ = None
            self._between_steps.put(self._engine._tidy)
        except Exception:
            logger.exception("%s failed", call.method)
            value = ApiError(500, "the request failed; the server's log has the cause")
        self._outbox.put(Reply(call.number, value))

    def _read(self) -> None:
        pool = ThreadPoolExecutor(_THREADS, "compiled_lora-call")
        try:
            while call := self._connection.recv():
                pool.submit(self._answer, call)
        except (EOFError, OSError):
            logger.error("the HTTP process has gone")
        finally:
            self._between_steps.put(None)

    def _write(self) -> None:
        try:
            while True:
                self._connection.send(self._outbox.get())
        except OSError:
            self._between_steps.put(None)
