"""The engine's process: an `EngineLoop`, and the calls that the HTTP process makes to it."""

import gc
import logging
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ..api.config import EngineConfig
from ..api.lora_request import LoRAMix
from ..api.request import Request
from ..api.stats import CompileStats
from ..engine.loop import EngineLoop, start_core
from ..errors import ConfigError, RankError, UserError
from ..utils.process import exit_without_joining_threads
from .adapter_names import AdapterNames
from .messages import ApiError, Job, Progress, PromptInfo, Ready, RemoteCall, Reply, ServingConfig
from .metrics import Metrics, RequestTimer

if TYPE_CHECKING:
    from ..engine.request_state import RequestState

logger = logging.getLogger(__name__)

_MAX_CALLS = 64
"""Calls that may run at once, so that one which reads an adapter holds up no other."""


def run_engine_process(config: ServingConfig, connection: Connection) -> None:
    """Start the engine, tell the HTTP process how that went, and serve it until it goes."""
    try:
        process = EngineProcess(config, connection)
    except ApiError as error:
        connection.send(ConfigError(error.message))
        return
    except UserError as error:
        connection.send(ConfigError(str(error), error.param))
        return
    except (RankError, OSError) as error:
        connection.send(ChildProcessError(str(error)))
        return
    try:
        process.run()
    except Exception:
        logger.exception("the engine has died")
    finally:
        exit_without_joining_threads()


@dataclass
class _OpenRequest:
    """One prompt of a job, from its submission to its last event."""

    state: "RequestState"
    job_id: int
    prompt_index: int
    is_streamed: bool
    timer: RequestTimer


class EngineProcess:
    """Answers the HTTP process's calls on a pool of threads, while the main thread steps."""

    def __init__(self, config: ServingConfig, connection: Connection) -> None:
        engine_config = EngineConfig.from_arguments(config.model, config.engine_settings)
        core = start_core(engine_config, CompileStats())
        self._loop = EngineLoop(core, self._report)
        self._connection = connection
        self._outbox: queue.SimpleQueue[Ready | Reply | list[Progress]] = queue.SimpleQueue()
        self._open: dict[str, _OpenRequest] = {}
        self._names = AdapterNames(config, self._loop)
        self._metrics = Metrics(config.model_names[0], core.stats, core.acceptance)

    def run(self) -> None:
        # A full collection over torch's million objects would stall a step for a third of a second.
        gc.collect()
        gc.freeze()
        for target in (self._read_calls, self._write_messages):
            threading.Thread(target=target, daemon=True).start()
        self._outbox.put(Ready(self._loop.core.limits.max_model_len))
        self._loop.run()

    # The calls.

    def generate(self, job_id: int, job: Job) -> list[PromptInfo]:
        arrival = time.monotonic()
        parts = [(self._names.find(each.name, each.param), each.scale) for each in job.adapters]
        mix = LoRAMix(parts) if parts else None
        requests = [
            Request(_request_id(job_id, index), prompt, job.params, mix, job.json_schema)
            for index, prompt in enumerate(job.prompts)
        ]
        try:
            prepared = self._loop.prepare(requests)
        finally:
            self._names.remove_if_stale([lora for lora, _ in parts])
        for index, state in enumerate(prepared):
            timer = RequestTimer(self._metrics, arrival)
            self._open[state.request_id] = _OpenRequest(state, job_id, index, job.stream, timer)
        self._loop.submit(prepared)
        return [
            PromptInfo(len(state.prompt.token_ids), state.prompt_text() if job.echo else "")
            for state in prepared
        ]

    def abort(self, job_id: int, num_prompts: int) -> None:
        found = (self._open.get(_request_id(job_id, index)) for index in range(num_prompts))
        self._loop.abort([request.state for request in found if request])

    def load_adapter(self, name: str, path: str, inplace: bool) -> None:
        self._names.load(name, path, inplace)
        logger.info("loaded the adapter %r from %r", name, path)

    def unload_adapter(self, name: str) -> None:
        self._names.unload(name)
        logger.info("unloaded the adapter %r", name)

    def list_adapters(self) -> dict[str, str]:
        return self._names.paths()

    def metrics(self) -> bytes:
        return self._loop.call(self._metrics.render).result()

    def _report(self, advanced: Sequence["RequestState"]) -> None:
        """Send one message with all that a step's requests have gained."""
        now = time.monotonic()
        message = []
        for state in advanced:
            request = self._open[state.request_id]
            request.timer.observe(state, now)
            if request.is_streamed or state.finished:
                message.append(Progress(request.job_id, request.prompt_index, state.take_deltas()))
        if message:
            self._outbox.put(message)
        for state in advanced:
            if state.finished:
                del self._open[state.request_id]

    def _answer(self, call: RemoteCall) -> None:
        value: object
        try:
            value = getattr(self, call.method)(*call.arguments)
        except ApiError as error:
            value = error
        except UserError as error:
            value = ApiError(400, str(error), error.param)
        except Exception:
            logger.exception("%s failed", call.method)
            value = ApiError(500, "the request failed; the server's log has the cause")
        self._outbox.put(Reply(call.call_id, value))

    def _read_calls(self) -> None:
        pool = ThreadPoolExecutor(_MAX_CALLS, "compiled_lora-call")
        try:
            while call := self._connection.recv():
                pool.submit(self._answer, call)
        except (EOFError, OSError):
            logger.error("the HTTP process has gone")
        finally:
            self._loop.stop()

    def _write_messages(self) -> None:
        try:
            while True:
                self._connection.send(self._outbox.get())
        except OSError:
            self._loop.stop()


def _request_id(job_id: int, prompt_index: int) -> str:
    return f"{job_id}-{prompt_index}"
