"""Has the engine read the server's adapters, and removes each once nothing refers to it."""

import itertools
import threading
from collections import Counter

from ..adapters.failures import (
    AccessDeniedError,
    ChangedError,
    NoSuchAdapterError,
    SourceUnavailableError,
)
from ..api.adapter_url import is_remote
from ..api.lora_request import LoRARequest
from ..engine.loop import EngineLoop
from ..errors import AdapterError
from .messages import ApiError

_MAX_READS = 64
"""Adapters that may be read at once, since each needs its size in memory."""
_STATUSES = {
    AccessDeniedError: 403,
    NoSuchAdapterError: 404,
    ChangedError: 409,
    SourceUnavailableError: 503,
}


class AdapterIds:
    """Gives each adapter that is read a new id, and counts its references. Safe on any thread."""

    def __init__(self, engine: EngineLoop) -> None:
        self._engine = engine
        self._new_ids = itertools.count(1)
        self._references: Counter[int] = Counter()
        """By id: one for its name, and one for each job that is being prepared."""
        self._lock = threading.Lock()
        self._reads = threading.Semaphore(_MAX_READS)
        self._remote_reads = threading.Semaphore(_MAX_READS)
        """Counted apart, so that a slow object store holds up no folder."""

    def read(self, name: str, path: str) -> LoRARequest:
        """Have the engine read an adapter, under a new id with one reference."""
        lora = LoRARequest(name, next(self._new_ids), path)
        with self._remote_reads if is_remote(path) else self._reads:
            try:
                self._engine.add_lora(lora)
            except AdapterError as error:
                if status := status_of(error.__cause__):
                    raise ApiError(status, str(error.__cause__), "lora_path") from error
                raise
        with self._lock:
            self._references[lora.lora_int_id] = 1
        return lora

    def retain(self, lora: LoRARequest) -> bool:
        """Add a reference. Returns False if it is too late, since the last one has gone."""
        with self._lock:
            if is_registered := lora.lora_int_id in self._references:
                self._references[lora.lora_int_id] += 1
        return is_registered

    def release(self, lora: LoRARequest) -> None:
        with self._lock:
            self._references[lora.lora_int_id] -= 1
            if self._references[lora.lora_int_id]:
                return
            del self._references[lora.lora_int_id]
        self._engine.remove_lora(lora.lora_int_id)


def status_of(cause: BaseException | None) -> int | None:
    """The status for a failure to get at an adapter's files, if this is one."""
    return next((status for kind, status in _STATUSES.items() if isinstance(cause, kind)), None)
