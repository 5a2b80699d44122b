"""The engine's process: an `EngineLoop`, and the calls that the HTTP process makes to it."""

import contextlib
import gc
import logging
import pickle
import queue
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, TypeAlias

from ..api.config import EngineConfig
from ..api.lora_request import LoRAMix
from ..api.outputs import CompletionDelta
from ..api.request import Chat
from ..api.stats import CompileStats
from ..engine.loop import EngineLoop, start_core
from ..errors import ConfigError, RankError, UserError
from ..utils.lanes import Lanes
from ..utils.process import exit_without_joining_threads
from .adapter_names import AdapterNames
from .adapter_root import canonical_name
from .config import ServingConfig
from .jobs import answer_query, describe_prompt, request_of
from .messages import (
    ApiError,
    Failure,
    Job,
    NamedAdapter,
    Progress,
    PromptInfo,
    Ready,
    RemoteCall,
    Reply,
    TokenizerQuery,
)
from .monitoring.metrics import Metrics, RequestTimer

if TYPE_CHECKING:
    from ..engine.request_state import RequestState

logger = logging.getLogger(__name__)

_LANE_WIDTH = 4
"""Calls of one kind, for one adapter, that may run at once."""
_NUM_SHARED_LANES = 16
_MAX_THREADS = 1024

_Message: TypeAlias = Ready | Reply | list[Progress | Failure]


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
    has_failed: bool = False
    """Whether its report has, so that it only waits to be aborted."""


class EngineProcess:
    """Answers the HTTP process's calls on a pool of threads, while the main thread steps."""

    def __init__(self, config: ServingConfig, connection: Connection) -> None:
        engine_config = EngineConfig.from_arguments(config.model, config.engine_settings)
        core = start_core(engine_config, CompileStats())
        core.input_processor.start_sandboxes()
        self._loop = EngineLoop(core, self._report)
        self._connection = connection
        self._outbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._lanes = Lanes(_LANE_WIDTH, _MAX_THREADS)
        self._unsubmitted: dict[int, Job] = {}
        """By id, the jobs that have come, and have been neither submitted nor aborted."""
        self._open: dict[str, _OpenRequest] = {}
        self._names = AdapterNames(config, self._loop)
        self._metrics = Metrics(config.model_names[0], core.stats, core.acceptance)

    def run(self) -> None:
        # A full collection over torch's million objects would stall a step for a third of a second.
        gc.collect()
        gc.freeze()
        for target in (self._read_calls, self._write_messages):
            threading.Thread(target=target, daemon=True).start()
        core = self._loop.core
        self._outbox.put(Ready(core.limits.max_model_len, core.sampling_defaults))
        self._loop.run()

    # The calls.

    def generate(self, job_id: int, arrival: float) -> list[PromptInfo]:
        if (job := self._unsubmitted.get(job_id)) is None:
            raise ApiError.client_gone()
        try:
            prepared = self._prepare(job_id, job)
            prompts = self._describe_prompts(prepared, job)
            for index, state in enumerate(prepared):
                timer = RequestTimer(self._metrics, arrival)
                self._open[state.request_id] = _OpenRequest(state, job_id, index, job.stream, timer)
            self._loop.submit(prepared)
        finally:
            # Of this and `abort`, whichever comes second ends the requests.
            is_aborted = self._unsubmitted.pop(job_id, None) is None
        if is_aborted:
            self._loop.abort(prepared)
        return prompts

    def abort(self, job_id: int, num_prompts: int) -> None:
        if self._unsubmitted.pop(job_id, None) is None:
            found = (self._open.get(_request_id(job_id, index)) for index in range(num_prompts))
            self._loop.abort([request.state for request in found if request])

    def ask_tokenizer(self, query: TokenizerQuery) -> object:
        with self._holding(query.adapters) as mix:
            return answer_query(self._loop, query, mix)

    def load_adapter(self, name: str, path: str, inplace: bool) -> None:
        self._names.load(name, path, inplace)
        logger.info("loaded the adapter %r from %r", name, path)

    def follow_adapter(self, name: str, param: str) -> None:
        self._names.follow(name, param)

    def unload_adapter(self, name: str) -> None:
        self._names.unload(name)
        logger.info("unloaded the adapter %r", name)

    def list_adapters(self) -> dict[str, str]:
        return self._names.paths()

    def metrics(self) -> bytes:
        return self._loop.call(self._metrics.render).result()

    # Their parts.

    @contextlib.contextmanager
    def _holding(self, adapters: Sequence[NamedAdapter]) -> Iterator[LoRAMix | None]:
        with contextlib.ExitStack() as held:
            parts = [
                (held.enter_context(self._names.holding(name, param)), scale)
                for name, scale, param in adapters
            ]
            yield LoRAMix(parts) if parts else None

    def _prepare(self, job_id: int, job: Job) -> list["RequestState"]:
        with self._holding(job.adapters) as mix:
            indices = range(len(job.prompts))
            requests = [request_of(job, i, _request_id(job_id, i), mix) for i in indices]
            return self._loop.prepare(requests)

    def _describe_prompts(self, prepared: Sequence["RequestState"], job: Job) -> list[PromptInfo]:
        try:
            return [describe_prompt(job, state) for state in prepared]
        except Exception:
            self._loop.discard(prepared)
            raise

    def _report(self, advanced: Sequence["RequestState"]) -> None:
        """Send one message with all that a step's requests have gained."""
        now = time.monotonic()
        message: list[Progress | Failure] = []
        for state in advanced:
            request = self._open[state.request_id]
            if state.finished:
                del self._open[state.request_id]
            if request.has_failed:
                continue
            try:
                request.timer.observe(state, now)
                if request.is_streamed or state.finished:
                    deltas = [self._for_client(delta, state) for delta in state.take_deltas()]
                    message.append(Progress(request.job_id, request.prompt_index, deltas))
            except Exception:
                logger.exception("request %r could not be reported", state.request_id)
                request.has_failed = True
                message.append(Failure(request.job_id, ApiError.internal()))
        if message:
            self._outbox.put(message)

    def _for_client(self, delta: CompletionDelta, state: "RequestState") -> CompletionDelta:
        """Equal adapters share their weights, so an error about a file may be about another's."""
        if delta.finish_reason != "error" or not self._names.mentions_root(str(delta.stop_reason)):
            return delta
        names = " + ".join(sorted(map(repr, state.adapter_names())))
        reason = f"the files of {names} could not be read again; the server's log has the cause"
        return delta._replace(stop_reason=reason)

    def _dispatch(self, call: RemoteCall) -> None:
        """Give a call its lane. Those that wait for the same thing share one."""
        lane: Hashable
        match call.method, call.arguments:
            case "abort", _:
                self._answer(call)  # at once, and so never before its job has come
                return
            case "generate", (int(job_id), Job() as job):
                self._unsubmitted[job_id] = job
                call = call._replace(arguments=(job_id, time.monotonic()))
                lane = _lane_of(job)
            case "ask_tokenizer", (TokenizerQuery() as query,):
                lane = (call.method, *(canonical_name(each.name) for each in query.adapters))
            case method, arguments:
                lane = (method, *arguments[:1])  # an adapter's name, if it takes one
        self._lanes.submit(lane, self._answer, call)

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
            value = ApiError.internal()
        self._outbox.put(Reply(call.call_id, value))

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
                self._connection.send_bytes(_pickled(self._outbox.get()))
        except OSError:
            self._loop.stop()


def _lane_of(job: Job) -> Hashable:
    """What may make a job slow to prepare: its adapter, a chat template and a schema."""
    names = tuple(canonical_name(adapter.name) for adapter in job.adapters)
    prompt = job.prompts[0]
    kind = ("long chat" if prompt.is_long else "chat") if isinstance(prompt, Chat) else "completion"
    if len(names) <= 1 and job.grammar is None:
        return names, kind
    # A client can make up mixes and schemas without end, so they share a fixed number of lanes.
    shared_lane = hash((names, repr(job.grammar))) % _NUM_SHARED_LANES
    return names if len(names) <= 1 else "mix", kind, shared_lane


def _pickled(message: _Message) -> bytes:
    """A message's bytes, with an error in the place of any part that has none."""
    try:
        return pickle.dumps(message)
    except Exception:
        logger.exception("a message could not be pickled")
    if isinstance(message, Reply):
        return pickle.dumps(Reply(message.call_id, ApiError.internal()))
    assert isinstance(message, list)
    return pickle.dumps(list(map(_picklable, message)))


def _picklable(event: Progress | Failure) -> Progress | Failure:
    try:
        pickle.dumps(event)
    except Exception:
        return Failure(event.job_id, ApiError.internal())
    return event


def _request_id(job_id: int, prompt_index: int) -> str:
    return f"{job_id}-{prompt_index}"
