"""Limits how many adapters have metrics under their own names."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Final, Generic, TypeVar

BASE: Final = ""
"""The `lora_name` of the base model."""
OTHER: Final = "(other)"
"""The `lora_name` of all that have no label of their own."""
IDLE_SECONDS: Final = 600
"""An adapter that has not been used for so long gives up its label, if another needs one."""

_T = TypeVar("_T")


class ByAdapter(Generic[_T]):
    """A value for the base model, for each of up to `max_labels` adapters, and for the rest."""

    def __init__(self, max_labels: int, new_value: Callable[[], _T]) -> None:
        self.values = {BASE: new_value(), OTHER: new_value()}
        """By label."""
        self.max_labels = max_labels
        self._new_value = new_value
        self._last_used: OrderedDict[str, float] = OrderedDict()
        """For the adapters that have labels, least recently used first."""

    def find(self, name: str) -> _T:
        """The value for a name that a client may have made up, and so gets no label by this."""
        return self.values.get(name, self.values[OTHER])

    def use(self, name: str) -> _T:
        """The value for an adapter that is known to exist. It gets a label if one is to be had."""
        now = time.monotonic()
        if name in self._last_used:
            self._last_used[name] = now
            self._last_used.move_to_end(name)
        elif name not in self.values and self._make_room(now):
            self._last_used[name] = now
            self.values[name] = self._new_value()
        return self.find(name)

    def _make_room(self, now: float) -> bool:
        if len(self._last_used) < self.max_labels:
            return True
        oldest = next(iter(self._last_used), None)
        if oldest is None or now - self._last_used[oldest] < IDLE_SECONDS:
            return False
        del self._last_used[oldest], self.values[oldest]
        return True
