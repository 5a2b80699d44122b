"""Runs work on threads, so that slow work holds up only what is of its own kind."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

_T = TypeVar("_T")


@dataclass
class _Lane:
    """The work of one key."""

    num_threads: int = 0
    waiting: deque[Callable[[], None]] = field(default_factory=deque)


class Lanes:
    """A pool of threads, of which the work of one key takes at most `width`.

    The rest of that key's work waits its turn, and holds no thread. Safe on any thread.
    """

    def __init__(self, width: int, max_threads: int) -> None:
        self._width = width
        self._pool = ThreadPoolExecutor(max_threads, "compiled_lora-prepare")
        self._lanes: dict[Hashable, _Lane] = {}
        self._lock = threading.Lock()

    def submit(self, key: Hashable, function: Callable[..., _T], *arguments: object) -> Future[_T]:
        """Queue a call behind the rest of its key's."""
        future: Future[_T] = Future()
        with self._lock:
            lane = self._lanes.setdefault(key, _Lane())
            lane.waiting.append(functools.partial(_run, future, function, *arguments))
            if lane.num_threads == self._width:
                return future
            lane.num_threads += 1
        self._pool.submit(self._drain, key)
        return future

    def shutdown(self) -> None:
        """Wait for the work that has been queued, and end the threads."""
        self._pool.shutdown()

    def _drain(self, key: Hashable) -> None:
        while work := self._take(key):
            work()

    def _take(self, key: Hashable) -> Callable[[], None] | None:
        """A lane's next work. If there is none, the thread has left the lane."""
        with self._lock:
            lane = self._lanes[key]
            if lane.waiting:
                return lane.waiting.popleft()
            lane.num_threads -= 1
            if not lane.num_threads:
                del self._lanes[key]
            return None


def _run(future: Future[_T], function: Callable[..., _T], *arguments: object) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
