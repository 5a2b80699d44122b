"""The one loop that drives an engine, for `LLM`, `AsyncLLM` and the server alike."""

import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from ..api.lora_request import LoRAChoice, LoRARequest
from ..api.outputs import AnyRequestOutput
from ..api.request import Request
from ..errors import RankError, RequestError
from ..scheduler.finish import ABORTED, Finish, failure, step_failure
from .suspension import Change, Suspension

if TYPE_CHECKING:
    from .core import EngineCore
    from .request_state import RequestState
    from .vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_IDLE_CHECK_SECONDS = 1

Listener: TypeAlias = Callable[[Sequence["RequestState"]], None]
"""Is given the requests that have advanced, on the thread that steps. It must be quick.

If it raises, every request ends. So it must contain one's fault, as `EngineLoop.output` does.
"""


class EngineLoop:
    """Steps an `EngineCore` on one thread, and takes work for it from any.

    Every submitted request gets a last event: the listener is given it with `finished` set, whether
    it was answered or aborted, it failed, or the loop stopped.

    Either give a thread to `run`, or call `run_commands` and `step` from a loop of your own.
    """

    def __init__(self, core: "EngineCore", listener: Listener) -> None:
        self.core = core
        self.suspension = Suspension(core)
        self._listener = listener
        self._open: dict[RequestState, None] = {}
        """Submitted requests that have not had their last event."""
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finalizer may call `stop` on a thread that holds it
        self._is_stopped = False
        self._fatal_error: BaseException | None = None

    # For any thread.

    def prepare(self, requests: Collection[Request]) -> list["RequestState"]:
        """`EngineCore.prepare`, on the caller's thread, so that steps go on meanwhile."""
        with self._changing_adapters():
            self.suspension.check_takes_requests()
            return self.core.prepare(requests)

    def vocabulary_of(self, lora: LoRAChoice) -> "Vocabulary":
        """The tokens that requests with these adapters would have."""
        with self._changing_adapters():
            (lease,) = self.core.adapters.acquire([lora])
            self.core.adapters.release(lease)
        return self.core.input_processor.vocabulary_of(lease)

    def discard(self, requests: Sequence["RequestState"]) -> None:
        """Let go of prepared requests that will not be submitted."""
        with self._changing_adapters():
            self.core.discard(requests)

    def submit(self, requests: Sequence["RequestState"]) -> None:
        """Queue prepared requests for the next step."""
        self._post(functools.partial(self._submit, requests))

    def abort(self, requests: Sequence["RequestState"]) -> None:
        """End requests before the next step. Those that have ended by then are passed over."""
        self._commands.put(functools.partial(self._abort, requests))

    def add_lora(self, request: LoRARequest) -> bool:
        with self._changing_adapters():
            return self.core.adapters.add(request)

    def remove_lora(self, lora_id: int) -> bool:
        with self._changing_adapters():
            return self.core.adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        with self._changing_adapters():
            self.core.adapters.pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        self.check_running()
        return self.core.adapters.ids()

    def call(self, function: Callable[[], _T]) -> "Future[_T]":
        """Run a function between two steps, where it may read the core."""
        future: Future[_T] = Future()

        def command() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._post(command)
        return future

    def change(self, change: Change) -> "Future[None]":
        """Have one of `suspension`'s changes made. It cannot be cancelled."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._post(functools.partial(self.suspension.add, change, done, self._emit))
        return done

    def stop(self) -> None:
        """Take no more work, and make `run` abort the open requests and return."""
        with self._lock:
            self._is_stopped = True
        self._wake()

    def check_running(self) -> None:
        """Raise the reason why the loop takes no more work, if there is one."""
        if isinstance(self._fatal_error, RankError):
            raise RankError(str(self._fatal_error))
        if self._fatal_error:
            raise RuntimeError(f"the engine has died: {self._fatal_error!r}") from self._fatal_error
        if self._is_stopped:
            raise RequestError("the engine is closed")

    # For the thread that steps.

    def run(self) -> None:
        """Step until `stop`. A fault of no request's ends them all, and a lost engine the loop."""
        finish = ABORTED
        try:
            while not self._is_stopped:
                try:
                    self._wait_for_work()
                    self._step()
                except Exception as error:
                    self._end_all(step_failure(error))
                    self.core.executor.check_health()
                    logger.exception("a step failed, and its requests have ended with an error")
        except BaseException as error:
            self._fatal_error = error
            finish = step_failure(error)
            raise
        finally:
            self.stop()
            self._run_commands()  # what was posted just before: its requests need their last events
            self.suspension.close()
            self._end_all(finish)

    def step(self) -> None:
        """Run the queued commands and one step. If that raises, every open request has ended."""
        self.check_running()
        self.suspension.check_takes_requests()
        with self._ending_all_on_failure():
            self._step()

    def run_commands(self) -> None:
        """Carry out what has been asked for since the last step. It fails as `step` does."""
        with self._ending_all_on_failure():
            self._run_commands()

    def output(self, request: "RequestState") -> AnyRequestOutput:
        """A request's output. If that cannot be built, the request ends with an error."""
        try:
            return request.output()
        except Exception as error:
            finish = failure("building the output", error)
        self.core.fail(request, finish)
        self._open.pop(request, None)
        return request.bare_output(finish)

    def _step(self) -> None:
        self._run_commands()
        if self.suspension.pending:
            self.suspension.advance(self._emit)
        if self._open and self.suspension.is_running:
            self._emit(self.core.step())

    def _run_commands(self) -> None:
        if self._commands.empty():
            return
        for _ in range(self._commands.qsize()):  # no more, or a flood would hold the steps up
            self._commands.get()()
        self.core.free_unused()

    def _wait_for_work(self) -> None:
        """Run commands until there is more to do, and look now and then for a dead rank."""
        suspension = self.suspension
        while not (
            (self._open and suspension.is_running) or suspension.pending or self._is_stopped
        ):
            try:
                command = self._commands.get(timeout=_IDLE_CHECK_SECONDS)
            except queue.Empty:
                self.core.executor.check_ranks()
            else:
                command()
                self.core.free_unused()

    @contextlib.contextmanager
    def _ending_all_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end_all(step_failure(error))
            raise

    def _submit(self, requests: Sequence["RequestState"]) -> None:
        self._open.update(dict.fromkeys(requests))
        self.suspension.submit(requests)

    def _abort(self, requests: Sequence["RequestState"]) -> None:
        unfinished = [request for request in dict.fromkeys(requests) if not request.finished]
        self.core.abort(unfinished)
        self._emit(unfinished)

    def _end_all(self, finish: Finish) -> None:
        self.core.reset()
        for request in self._open:
            self.core.end(request, finish)
        self._emit(list(self._open))
        self._wake()  # to free their adapters

    def _emit(self, requests: Sequence["RequestState"]) -> None:
        if requests:
            self._listener(requests)
        for request in requests:
            if request.finished:
                self._open.pop(request, None)

    @contextlib.contextmanager
    def _changing_adapters(self) -> Iterator[None]:
        """Whatever the block frees or pins, even by failing, the thread that steps must see to."""
        self.check_running()
        try:
            yield
        finally:
            self._wake()

    def _post(self, command: Callable[[], object]) -> None:
        """Queue a command that is sure to be run."""
        with self._lock:
            self.check_running()
            self._commands.put(command)

    def _wake(self) -> None:
        self._commands.put(lambda: None)
