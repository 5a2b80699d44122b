"""The names under which adapters are served."""

import contextlib
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

from ..api.lora_request import LoRARequest
from ..engine.loop import EngineLoop
from ..errors import UserError, quote
from .adapter_root import MAX_NAME, AdapterRoot, Snapshot, canonical_name
from .config import ServingConfig
from .messages import ApiError

RECHECK_SECONDS: Final = 1
"""How long a folder under the root is taken not to have changed."""
_MAX_READS = 64
"""Adapters that may be read at once, since each needs its size in memory."""


class _Entry(NamedTuple):
    """What a name means."""

    lora: LoRARequest
    shown_path: str
    snapshot: Snapshot | None = None
    """What it was read from, if it follows a folder under the root."""
    checked_at: float = 0.0

    def is_current(self) -> bool:
        return self.snapshot is None or time.monotonic() - self.checked_at < RECHECK_SECONDS


class _ChangingError(ApiError):
    """An adapter's files changed as they were about to be read, or while they were."""

    def __init__(self, name: str) -> None:
        super().__init__(409, f"the files of {name!r} are being written: try again")


class AdapterNames:
    """Maps names to the engine's adapter ids. Safe on any thread.

    Each load takes a new id, so a failed reload cannot harm the adapter that has the name.
    An adapter that was given its name keeps its weights. One that was found under the root by its
    name follows its folder.
    """

    def __init__(self, config: ServingConfig, engine: EngineLoop) -> None:
        self._engine = engine
        self._base_names = config.model_names
        self._root = AdapterRoot(config.lora_root) if config.lora_root else None
        self._entries: dict[str, _Entry] = {}
        self._ids = itertools.count(1)
        self._references: Counter[int] = Counter()
        """By id: one for its name, and one for each job that is being prepared."""
        self._reads = threading.Semaphore(_MAX_READS)
        self._lock = threading.Lock()
        self._name_locks: weakref.WeakValueDictionary[str, threading.Semaphore]
        self._name_locks = weakref.WeakValueDictionary()
        for name, path in config.adapters.items():
            self._check_name(name, may_exist=False)
            self._replace(name, _Entry(self._read(name, path), path))

    def paths(self) -> dict[str, str]:
        """By name, as clients may see them."""
        for name in self._entries.copy():
            if self._is_deleted(name):
                with self._lock_for(name):
                    self._forget_if_deleted(name)
        return {name: entry.shown_path for name, entry in self._entries.copy().items()}

    def load(self, name: str, path: str, inplace: bool) -> None:
        with self._lock_for(name):
            self._forget_if_deleted(name)
            self._check_name(name, may_exist=inplace)
            if self._root is None:
                self._replace(name, _Entry(self._read(name, path), path))
                return
            relative = self._root.relative(path)
            if relative is None or (snapshot := self._root.snapshot(relative)) is None:
                message = f"there is no adapter {quote(path)} under --lora-root"
                raise ApiError(404, message, "lora_path")
            lora = self._read_unchanged(self._root, name, relative, snapshot)
            self._replace(name, _Entry(lora, relative))

    def unload(self, name: str) -> None:
        key = self._key(name)
        with self._lock_for(key):
            if key not in self._entries:
                raise ApiError(404, f"no adapter is named {quote(name)}", "lora_name")
            self._replace(key, None)

    @contextlib.contextmanager
    def holding(self, name: str, param: str) -> Iterator[LoRARequest]:
        """The adapter of a name, which stays registered for the block.

        If it did not, the engine would read its path again, whatever had come to be there.
        """
        while not self._retain(lora := self._find(name, param)):
            pass  # it has just been replaced
        try:
            yield lora
        finally:
            self._release(lora)

    def follow(self, name: str, param: str) -> None:
        """Make a name mean its folder under the root, whatever it has meant."""
        with self._lock_for(name):
            if (entry := self._entries.get(name)) and entry.snapshot is None:
                self._replace(name, None)
            self._refresh(name, param)

    def mentions_root(self, text: str) -> bool:
        return self._root is not None and self._root.is_mentioned(text)

    def _key(self, name: str) -> str:
        """The one name of all that spell a folder under the root."""
        return name if name in self._entries or not self._root else canonical_name(name) or name

    def _lock_for(self, name: str) -> threading.Semaphore:
        with self._lock:
            return self._name_locks.setdefault(name, threading.Semaphore())

    def _is_deleted(self, name: str) -> bool:
        """Whether a name follows a folder that has gone."""
        entry = self._entries.get(name)
        return bool(self._root and entry and entry.snapshot and not self._root.has_adapter(name))

    def _forget_if_deleted(self, name: str) -> None:
        if self._is_deleted(name):
            self._replace(name, None)

    def _check_name(self, name: str, *, may_exist: bool) -> None:
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise ApiError(400, f"a name is 1 to {MAX_NAME} printable characters", "lora_name")
        if name in self._base_names or (name in self._entries and not may_exist):
            advice = "" if name in self._base_names else ": set load_inplace to replace it"
            raise ApiError(400, f"the name {name!r} is taken{advice}", "lora_name")

    def _find(self, name: str, param: str) -> LoRARequest:
        key = self._key(name)
        if (entry := self._entries.get(key)) and entry.is_current():
            return entry.lora
        with self._lock_for(key):
            if (entry := self._entries.get(key)) and entry.is_current():
                return entry.lora
            return self._refresh(key, param)

    def _refresh(self, name: str, param: str) -> LoRARequest:
        """Bring a name into line with its folder. While that is being written, it stays as is."""
        root = self._root
        may_be_folder = canonical_name(name) and name not in self._base_names
        if not (root and may_be_folder and (snapshot := root.snapshot(name))):
            self._replace(name, None)
            raise ApiError(404, f"no model or adapter is named {quote(name)}", param)
        entry = self._entries.get(name)
        if entry is None or entry.snapshot != snapshot:
            time.sleep(snapshot.seconds_to_settle())
            try:
                entry = _Entry(self._read_unchanged(root, name, name, snapshot), name, snapshot)
            except _ChangingError:
                if entry is None:
                    raise
            except ApiError:
                self._replace(name, None)
                raise
        self._replace(name, entry._replace(checked_at=time.monotonic()))
        return entry.lora

    def _read_unchanged(
        self, root: AdapterRoot, name: str, relative: str, snapshot: Snapshot
    ) -> LoRARequest:
        """Read exactly the files of a snapshot, and never half of one adapter with another's."""

        def has_changed() -> bool:
            return root.snapshot(relative) != snapshot

        if has_changed():
            raise _ChangingError(name)
        try:
            lora = self._read(name, str(snapshot.folder))
        except (ApiError, UserError) as error:
            if has_changed():
                raise _ChangingError(name) from error
            message = error.message if isinstance(error, ApiError) else str(error)
            raise ApiError(400, root.hide(message), error.param) from error
        if has_changed():
            self._release(lora)
            raise _ChangingError(name)
        return lora

    def _read(self, name: str, path: str) -> LoRARequest:
        """Have the engine read an adapter, under a new id with one reference."""
        # These import torch, which the engine's start must be the first to do.
        from ..adapters.peft.files import UnreadableError
        from ..adapters.sources import HubUnavailableError, NoSuchAdapterError, open_source

        with self._reads:
            try:
                open_source(path)
            except UnreadableError as error:
                status = {NoSuchAdapterError: 404, HubUnavailableError: 503}.get(type(error), 400)
                raise ApiError(status, str(error), "lora_path") from error
            lora = LoRARequest(name, next(self._ids), path)
            self._engine.add_lora(lora)
        with self._lock:
            self._references[lora.lora_int_id] = 1
        return lora

    def _replace(self, name: str, entry: _Entry | None) -> None:
        """Give a name another meaning, or none. Requests in flight keep the old weights."""
        old = self._entries.get(name)
        if entry:
            self._entries[name] = entry
        elif old:
            del self._entries[name]
        if old and (entry is None or entry.lora is not old.lora):
            self._release(old.lora)

    def _retain(self, lora: LoRARequest) -> bool:
        with self._lock:
            if is_registered := lora.lora_int_id in self._references:
                self._references[lora.lora_int_id] += 1
        return is_registered

    def _release(self, lora: LoRARequest) -> None:
        with self._lock:
            self._references[lora.lora_int_id] -= 1
            if self._references[lora.lora_int_id]:
                return
            del self._references[lora.lora_int_id]
        self._engine.remove_lora(lora.lora_int_id)
