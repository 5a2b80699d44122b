"""The names under which adapters are served."""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ..adapters.failures import (
    FetchError,
)
from ..api.adapter_url import check_clients_url, check_url, is_remote
from ..api.lora_request import LoRAMix, LoRARequest
from ..engine.loop import EngineLoop
from ..errors import UserError, quote
from .adapter_ids import AdapterIds, status_of
from .config import ServingConfig
from .messages import ApiError, NamedAdapter
from .roots import open_root
from .roots.base import MAX_NAME, AdapterRoot, FolderSnapshot, canonical_name

logger = logging.getLogger(__name__)

RECHECK_SECONDS: Final = 1
"""How long a folder under the root is taken not to have changed."""
REMOTE_RECHECK_SECONDS: Final = 10
"""The same under a URL, where each look is a request that is paid for."""
_RETRY_SECONDS = 1
"""A first read that has taken longer to fail with a 503 is not tried again for so long."""
_PASSING_STATUSES = (403, 409, 503)
"""These say nothing against an adapter's files, so one that serves goes on serving."""


class _Entry(NamedTuple):
    """What a name means."""

    lora: LoRARequest
    shown_path: str
    snapshot: FolderSnapshot | None = None
    """What it was read from, if it follows a folder under the root."""
    checked_at: float = 0.0
    is_unconfirmed: bool = False
    """Whether the last look at that folder failed."""

    def is_current(self) -> bool:
        if self.snapshot is None:
            return True
        seconds = REMOTE_RECHECK_SECONDS if is_remote(self.snapshot.location) else RECHECK_SECONDS
        return time.monotonic() - self.checked_at < seconds


class _Outage(NamedTuple):
    """A 503 that was slow to come. The requests that have queued behind it get it too."""

    message: str
    expires_at: float


class AdapterNames:
    """Maps names to the engine's adapter ids. Safe on any thread.

    Each load takes a new id, so a failed reload cannot harm the adapter that has the name.
    An adapter that was given its name keeps its weights. One that was found under the root by its
    name follows its folder.
    """

    def __init__(self, config: ServingConfig, engine: EngineLoop) -> None:
        self._ids = AdapterIds(engine)
        self._base_names = config.model_names
        self._root = open_root(config.lora_root) if config.lora_root else None
        self._entries: dict[str, _Entry] = {}
        self._outages: dict[str, _Outage] = {}
        self._lock = threading.Lock()
        self._name_locks: weakref.WeakValueDictionary[str, threading.Semaphore]
        self._name_locks = weakref.WeakValueDictionary()
        for name, path in config.adapters.items():
            self._check_name(name, may_exist=False)
            self._replace(name, _Entry(self._ids.read(name, path), path))

    def paths(self) -> dict[str, str]:
        """By name, as clients may see them: those that are loaded, then the rest of the root's."""
        under_root = self._root.names() if self._root else []
        for name in self._entries.copy():
            if self._is_deleted(name):
                with self._lock_for(name):
                    self._forget_if_deleted(name)
        loaded = {name: entry.shown_path for name, entry in self._entries.copy().items()}
        taken = {*loaded, *self._base_names}
        return loaded | {name: name for name in under_root if name not in taken}

    def is_loaded(self, name: str) -> bool:
        return self._key(name) in self._entries

    def load(self, name: str, path: str, inplace: bool) -> None:
        with self._lock_for(name):
            self._forget_if_deleted(name)
            self._check_name(name, may_exist=inplace)
            if (root := self._root) is None:
                check_clients_url(path)
                self._replace(name, _Entry(self._ids.read(name, path), path))
                return
            check_url(path)
            with _hiding(root, "lora_path"):
                relative = root.relative(path)
                if relative is None or (snapshot := root.snapshot(relative)) is None:
                    message = f"there is no adapter {quote(path)} under --lora-root"
                    raise ApiError(404, message, "lora_path")
                lora = self._read_unchanged(root, name, relative, snapshot)
            self._replace(name, _Entry(lora, relative))

    def unload(self, name: str) -> None:
        key = self._key(name)
        with self._lock_for(key):
            if key not in self._entries:
                raise ApiError.unknown_adapter(name)
            self._replace(key, None)

    @contextlib.contextmanager
    def holding(self, name: str, param: str) -> Iterator[LoRARequest]:
        """The adapter of a name, which stays registered for the block.

        If it did not, the engine would read its path again, whatever had come to be there.
        """
        while not self._ids.retain(lora := self._find(name, param)):
            pass  # it has just been replaced
        try:
            yield lora
        finally:
            self._ids.release(lora)

    @contextlib.contextmanager
    def holding_mix(self, adapters: Sequence[NamedAdapter]) -> Iterator[LoRAMix | None]:
        """`holding` for all of a request's adapters. None is the base model."""
        with contextlib.ExitStack() as held:
            parts = [
                (held.enter_context(self.holding(name, param)), scale)
                for name, scale, param in adapters
            ]
            yield LoRAMix(parts) if parts else None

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
        if not (self._root and entry and entry.snapshot):
            return False
        return self._root.is_deleted(name, entry.checked_at)

    def _forget_if_deleted(self, name: str) -> None:
        if self._is_deleted(name):
            self._drop(name, "its folder has gone")

    def _check_name(self, name: str, *, may_exist: bool) -> None:
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise ApiError(400, f"a name is 1 to {MAX_NAME} printable characters", "lora_name")
        if name in self._base_names:
            raise ApiError(400, f"the name {name!r} is taken", "lora_name")
        if name in self._entries and not may_exist:
            raise ApiError.name_in_use(name)

    def _find(self, name: str, param: str) -> LoRARequest:
        key = self._key(name)
        if (entry := self._entries.get(key)) and entry.is_current():
            return entry.lora
        with self._lock_for(key):
            if (entry := self._entries.get(key)) and entry.is_current():
                return entry.lora
            return self._refresh(key, param)

    def _refresh(self, name: str, param: str) -> LoRARequest:
        """Bring a name into line with its folder. While that cannot be read, it stays as it is."""
        old = self._entries.get(name)
        try:
            entry = (
                self._entry_from_root(name, old, param) if old else self._first_entry(name, param)
            )
        except ApiError as error:
            if old is None or error.status not in _PASSING_STATUSES:
                self._drop(name, "its folder has gone" if error.status == 404 else error.message)
                raise
            entry = old._replace(is_unconfirmed=error.status != 409)
            if entry.is_unconfirmed and not old.is_unconfirmed:
                logger.warning("the adapter %r keeps its weights for now: %r", name, error.message)
        if old is None or entry.lora is not old.lora:
            logger.info("%s the adapter %r under --lora-root", "re-read" if old else "read", name)
        self._replace(name, entry._replace(checked_at=time.monotonic()))
        return entry.lora

    def _first_entry(self, name: str, param: str) -> _Entry:
        """Read a name that is not loaded. Its requests must not each wait out a hung store."""
        began = time.monotonic()
        if (outage := self._outages.get(name)) and began < outage.expires_at:
            raise ApiError(503, outage.message, param)
        try:
            return self._entry_from_root(name, None, param)
        except ApiError as error:
            if error.status == 503 and (now := time.monotonic()) - began > _RETRY_SECONDS:
                with self._lock:
                    recent = {n: each for n, each in self._outages.items() if now < each.expires_at}
                    self._outages = recent | {name: _Outage(error.message, now + _RETRY_SECONDS)}
            raise

    def _entry_from_root(self, name: str, old: _Entry | None, param: str) -> _Entry:
        """What a name's folder holds now, which is read unless `old` is that."""
        missing = ApiError.unknown_model(name, param)
        root = self._root
        if root is None or not canonical_name(name) or name in self._base_names:
            raise missing
        with _hiding(root, param):
            snapshot = root.recheck(name) if old else root.snapshot(name)
            if snapshot is None:
                raise missing
            if old and old.snapshot == snapshot:
                return _Entry(old.lora, name, snapshot)
            time.sleep(snapshot.seconds_to_settle())
            return _Entry(self._read_unchanged(root, name, name, snapshot), name, snapshot)

    def _read_unchanged(
        self, root: AdapterRoot, name: str, relative: str, snapshot: FolderSnapshot
    ) -> LoRARequest:
        """Read exactly the files of a snapshot, and never half of one adapter with another's."""

        def check_unchanged() -> None:
            if root.snapshot(relative) != snapshot:
                raise ApiError(409, f"the files of {name!r} are being written: try again")

        check_unchanged()
        try:
            lora = self._ids.read(name, snapshot.location)
        except (ApiError, UserError) as error:
            if not (isinstance(error, ApiError) and error.status in _PASSING_STATUSES):
                check_unchanged()  # a change explains any damage
            raise
        try:
            check_unchanged()
        except BaseException:
            self._ids.release(lora)
            raise
        return lora

    def _drop(self, name: str, reason: str) -> None:
        """Stop serving a name that follows a folder, if it is being served."""
        if name in self._entries:
            self._replace(name, None)
            logger.info("dropped the adapter %r under --lora-root: %r", name, reason)

    def _replace(self, name: str, entry: _Entry | None) -> None:
        """Give a name another meaning, or none. Requests in flight keep the old weights."""
        old = self._entries.get(name)
        if entry:
            self._entries[name] = entry
        elif old:
            del self._entries[name]
        if old and (entry is None or entry.lora is not old.lora):
            self._ids.release(old.lora)


@contextlib.contextmanager
def _hiding(root: AdapterRoot, param: str) -> Iterator[None]:
    """Make what fails in the block an ApiError that does not say where the root is."""
    try:
        yield
    except FetchError as error:
        raise ApiError(status_of(error) or 503, root.hide(str(error)), param) from error
    except UserError as error:
        raise ApiError(400, root.hide(str(error)), error.param) from error
    except ApiError as error:
        if error.__cause__ is None:
            raise  # it quotes only the client, and hiding that would confirm a guess
        raise ApiError(error.status, root.hide(error.message), param) from error
