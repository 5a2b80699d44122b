"""The engine's process: an `EngineLoop`, and the calls that the HTTP process makes to it."""

import functools
import gc
import logging
import pickle
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from ..api.config import EngineConfig
from ..api.request import Chat
from ..api.stats import CompileStats
from ..engine.loop import EngineLoop
from ..engine.start import start_core
from ..errors import ConfigError, RankError, UserError, quote
from ..utils.lanes import Lanes
from ..utils.process import exit_without_joining_threads
from .adapter_names import AdapterNames
from .config import ServingConfig
from .jobs import Jobs
from .messages import (
    ApiError,
    EngineInfo,
    EngineState,
    Job,
    PromptInfo,
    Ready,
    RemoteCall,
    RemoteResult,
    TokenizerQuery,
)
from .monitoring.logs import start_logging
from .monitoring.summary import log_summary
from .monitoring.throughput import log_throughput
from .pickling import Message, pickled
from .roots import open_root
from .roots.base import canonical_name
from .server_info import describe_engine
from .tokenizer_queries import answer_query

if TYPE_CHECKING:
    from ..engine.request_state import RequestState

logger = logging.getLogger(__name__)

_LANE_WIDTH = 4
"""Calls of one kind, for one adapter, that may run at once."""
_NUM_SHARED_LANES = 16
_MAX_THREADS = 1024


def run_engine_process(config: ServingConfig, connection: Connection) -> None:
    """Start the engine, tell the HTTP process how that went, and serve it until it goes."""
    start_logging(config.monitoring)
    try:
        process = EngineProcess(config, connection)
        start_logging(config.monitoring)  # again, now that the libraries have been imported
    except (ApiError, UserError) as error:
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


class EngineProcess:
    """Answers the HTTP process's calls on a pool of threads, while the main thread steps."""

    def __init__(self, config: ServingConfig, connection: Connection) -> None:
        engine_config = EngineConfig.from_arguments(config.model, config.engine_settings)
        if config.lora_root:
            open_root(config.lora_root).check()  # before the model, which may take minutes
        core = start_core(engine_config, CompileStats())
        core.input_processor.start_sandboxes()
        self._loop = EngineLoop(core, self._report)
        self._config = config
        self._connection = connection
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._lanes = Lanes(_LANE_WIDTH, _MAX_THREADS)
        self._reading_lanes = Lanes(_LANE_WIDTH, _MAX_THREADS)
        """For calls whose adapters are not loaded, so that a hung store takes no other's thread."""
        self._names = AdapterNames(config, self._loop)
        self._jobs = Jobs(self._loop, self._names, config.monitoring.max_adapter_labels)
        log_summary(core, config)

    def run(self) -> None:
        # A full collection over torch's million objects would stall a step for a third of a second.
        gc.collect()
        gc.freeze()
        for target in (self._read_calls, self._write_messages):
            threading.Thread(target=target, daemon=True).start()
        if interval := self._config.monitoring.stats_interval:
            arguments = (self._loop, self._jobs.total, interval)
            threading.Thread(target=log_throughput, args=arguments, daemon=True).start()
        core = self._loop.core
        self._outbox.put(Ready(core.limits.max_model_len, core.sampling_defaults))
        self._loop.run()

    # The calls.

    def generate(self, job_id: int) -> list[PromptInfo]:
        return self._jobs.submit(job_id)

    def abort(self, job_id: int) -> None:
        self._jobs.abort(job_id)

    def ask_tokenizer(self, query: TokenizerQuery) -> object:
        with self._names.holding_mix(query.adapters) as mix:
            return answer_query(self._loop, query, mix)

    def load_adapter(self, name: str, path: str, inplace: bool) -> None:
        verb = "reloaded" if inplace and name in self._loop.core.adapters.names() else "loaded"
        try:
            self._names.load(name, path, inplace)
        except (ApiError, UserError) as error:
            logger.warning("refused the adapter %s: %s", quote(name), error)
            raise
        logger.info("%s the adapter %r from %r", verb, name, path)

    def follow_adapter(self, name: str, param: str) -> None:
        self._names.follow(name, param)

    def unload_adapter(self, name: str) -> None:
        self._names.unload(name)
        logger.info("unloaded the adapter %r", name)

    def list_adapters(self) -> dict[str, str]:
        return self._names.paths()

    def snapshot(self) -> bytes:
        """A pickled `EngineSnapshot`. Writing it out as metrics here would hold the steps up."""
        return self._loop.call(lambda: pickle.dumps(self._jobs.snapshot())).result()

    def change_state(self, name: str, *arguments: object) -> "Future[None]":
        """Make the change that this method of `Suspension` builds."""
        return self._loop.change(getattr(self._loop.suspension, name)(*arguments))

    def state(self) -> EngineState:
        return EngineState(self._loop.suspension.is_paused, self._loop.suspension.is_sleeping)

    def describe(self) -> EngineInfo:
        return describe_engine(self._loop.core, self._config)

    # The pipe.

    def _report(self, advanced: Sequence["RequestState"]) -> None:
        """Send one message with all that a step's requests have gained."""
        if events := self._jobs.take_events(advanced):
            self._outbox.put(events)

    def _dispatch(self, call: RemoteCall) -> None:
        """Give a call its lane. Those that wait for the same thing share one."""
        lane: Hashable
        subject = call.method
        match call.method, call.arguments:
            case "abort" | "change_state", _:
                self._answer(call, subject)  # at once, and so in order: an abort after its job
                return
            case "generate", (int(job_id), Job() as job):
                self._jobs.add(job_id, job)
                call = call._replace(arguments=(job_id,))
                names = [each.name for each in job.adapters]
                lane = _lane_of(job)
                subject = f"request {job.request_id or job_id!r}"
            case "ask_tokenizer", (TokenizerQuery() as query,):
                names = [each.name for each in query.adapters]
                lane = (call.method, *map(canonical_name, names))
            case method, arguments:
                names = list(map(str, arguments[:1]))  # an adapter's, if it takes one
                lane = (method, *names)
        lanes = self._lanes if all(map(self._names.is_loaded, names)) else self._reading_lanes
        lanes.submit(lane, self._answer, call, subject)

    def _answer(self, call: RemoteCall, subject: str) -> None:
        """Make a call and send its result. `subject` names it in the log, if it fails."""
        method = getattr(self, call.method)
        self._send_result(call, subject, functools.partial(method, *call.arguments))

    def _send_result(self, call: RemoteCall, subject: str, get_value: Callable[[], object]) -> None:
        """Send a value or its error. That of a future is sent when it is done."""
        try:
            value = get_value()
        except ApiError as error:
            value = error
        except UserError as error:
            value = ApiError.of(error)
        except Exception:
            logger.exception("%s failed", subject)
            value = ApiError.internal()
        if isinstance(value, Future):
            value.add_done_callback(lambda done: self._send_result(call, subject, done.result))
        else:
            self._outbox.put(RemoteResult(call.call_id, value))

    def _read_calls(self) -> None:
        try:
            while call := self._connection.recv():
                self._dispatch(call)
        except (EOFError, OSError):
            logger.error("the HTTP process has gone")
        finally:
            self._loop.stop()

    def _write_messages(self) -> None:
        try:
            while True:
                self._connection.send_bytes(pickled(self._outbox.get()))
        except OSError:
            self._loop.stop()


def _lane_of(job: Job) -> Hashable:
    """A job's lane, by what may be slow to prepare: its adapter, a template, images, a schema."""
    names = tuple(canonical_name(adapter.name) for adapter in job.adapters)
    prompt = job.prompts[0]
    kind = (prompt.is_long, prompt.has_images) if isinstance(prompt, Chat) else "completion"
    if len(names) <= 1 and job.grammar is None:
        return names, kind
    # A client can make up mixes and schemas without end, so they share a fixed number of lanes.
    shared_lane = hash((names, repr(job.grammar))) % _NUM_SHARED_LANES
    return names if len(names) <= 1 else "mix", kind, shared_lane
