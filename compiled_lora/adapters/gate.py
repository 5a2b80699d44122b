"""Lets any number of threads into a section, and one of them wait until it is empty."""

import contextlib
import threading
from collections.abc import Iterator


class Gate:
    """Keeps the engine from falling asleep under a read."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._num_inside = 0
        self._is_shut = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_shut)
            self._num_inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._num_inside -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def shut(self) -> Iterator[None]:
        """A block that starts when all have left, and during which others wait to enter."""
        try:
            with self._changed:
                self._is_shut = True
                self._changed.wait_for(lambda: not self._num_inside)
            yield
        finally:
            with self._changed:
                self._is_shut = False
                self._changed.notify_all()
