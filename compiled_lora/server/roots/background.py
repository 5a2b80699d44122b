"""Calls that a caller can stop waiting for, and come back to."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, NamedTuple, TypeVar

_T = TypeVar("_T")


class _Call(NamedTuple, Generic[_T]):
    """One that is under way, or whose result nobody has taken."""

    future: Future[_T]
    began: float


class BackgroundCalls(Generic[_T]):
    """Runs a function on threads of its own, once at a time for each argument."""

    def __init__(self, function: Callable[[str], _T]) -> None:
        self._function = function
        self._calls: dict[str, _Call[_T]] = {}
        self._lock = threading.Lock()

    def result(self, argument: str, patience: float) -> _T:
        """Start a call, or join the last one if its result has not been taken.

        Raises TimeoutError once it is `patience` seconds old. It goes on, for a later caller.
        """
        with self._lock:
            if (call := self._calls.get(argument)) is None:
                call = self._calls[argument] = _Call(Future(), time.monotonic())
                arguments = (call.future, argument)
                threading.Thread(target=self._run, args=arguments, daemon=True).start()
        if not wait([call.future], max(call.began + patience - time.monotonic(), 0)).done:
            raise TimeoutError
        with self._lock:
            if self._calls.get(argument) is call:
                del self._calls[argument]
        return call.future.result()

    def _run(self, future: Future[_T], argument: str) -> None:
        try:
            future.set_result(self._function(argument))
        except Exception as error:
            future.set_exception(error)
