"""Runs work on threads, so that slow work holds up only what is of its own kind."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field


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
        self._pool = ThreadPoolExecutor(max_threads, "compiled_lora-call")
        self._lanes: dict[Hashable, _Lane] = {}
        self._lock = threading.Lock()

    def submit(self, key: Hashable, work: Callable[[], None]) -> None:
        """Queue work, which must not raise, behind the rest of its key's."""
        with self._lock:
            lane = self._lanes.setdefault(key, _Lane())
            lane.waiting.append(work)
            if lane.num_threads == self._width:
                return
            lane.num_threads += 1
        self._pool.submit(self._drain, key)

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
