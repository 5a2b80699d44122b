"""The one owner of an engine's adapters: it has each read once, and frees it from every tier."""

import contextlib
import functools
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..api.config import EngineConfig
from ..api.lora_request import InMemoryLoRARequest, LoRAChoice, LoRARequest, parts_of
from ..errors import AdapterError, RequestError
from ..model.hf.tokenizer import TokenizerLoader
from ..model.targets import AdapterTargets
from ..utils.gc_control import gc_paused
from .accounts import Accounts, Lease, Registration
from .adapter import Adapter, PoolLimits
from .loader import AdapterLoader, LoadedAdapter, refusal, refusing_failures
from .processors import warn_of_another_processor
from .store.host_cache import HostBudget, HostCache
from .store.pool_allocator import PoolAllocator
from .tensor_source import TensorSource
from .tokenizers import AdapterTokenizers

logger = logging.getLogger(__name__)

_NUM_READERS = 4


class ResidentNames(NamedTuple):
    """The adapters whose weights are in each tier of memory. One may be in both."""

    device: list[str]
    host: list[str]


class AdapterManager:
    """Loads adapters, and keeps each for as long as an id or a lease refers to it.

    Any thread may call it, but `pool`, `sync`, `reset_pool`, `sleep` and `wake_up` belong to the
    thread that steps. Others only change the accounts; `sync` then frees and pins memory to match.
    """

    def __init__(
        self,
        config: EngineConfig,
        targets: AdapterTargets,
        limits: PoolLimits,
        tokenizers: TokenizerLoader | None,
    ) -> None:
        self._is_enabled = config.enable_lora
        self._limits = limits
        self._targets = targets
        self._is_pool_asleep = False
        self._loader = AdapterLoader(targets, limits.size)
        self._tokenizers = AdapterTokenizers(tokenizers)

        self._lock = threading.Condition(threading.Lock())
        self._accounts = Accounts(limits)
        self._ids_being_read: set[int] = set()
        self._ids_warned_of: set[int] = set()

        self._never_evict: set[Adapter] = set()
        """What was pinned at the last `sync`. Both tiers look into this one set."""
        self.host_cache = HostCache(HostBudget.from_config(config), targets, self._never_evict)
        self.reset_pool()
        _managers.add(self)

    def acquire(self, choices: Sequence[LoRAChoice]) -> list[Lease]:
        """A lease for each choice, or none at all. New ids are read first, in parallel."""
        each = [parts_of(choice) for choice in choices]
        requests = [part.lora for parts in dict.fromkeys(each) for part in parts]
        with self._registering(requests) as by_id, self._lock:
            return self._accounts.lease(each, by_id)

    def release(self, lease: Lease) -> None:
        """End a lease. Releasing twice is harmless."""
        with self._lock:
            self._accounts.release(lease)

    def add(self, request: LoRARequest) -> bool:
        """Read and check an adapter now. Returns False if its id is known, so nothing was read."""
        if not isinstance(request, LoRARequest):
            raise RequestError(f"add_lora takes a LoRARequest, not {request!r}", "lora_request")
        is_read = request.load_inplace or self.find(request.lora_int_id) is None
        self.release(*self.acquire([request]))
        return is_read

    def remove(self, lora_id: int) -> bool:
        """Forget an id and its pin. Returns whether it was known."""
        with self._lock:
            self._ids_warned_of.discard(lora_id)
            return self._accounts.remove(lora_id)

    def pin(self, lora_id: int) -> None:
        """Keep an id's adapter from eviction, unless a lease would then have no room."""
        with self._lock:
            self._accounts.pin(lora_id)

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._accounts.by_id)

    def names(self) -> dict[str, Adapter]:
        """What each name means. Of two ids with one name, the one that was added last counts."""
        with self._lock:
            return {each.name: each.adapter for each in self._accounts.by_id.values()}

    def resident_names(self) -> ResidentNames:
        named = self.names().items()
        return ResidentNames(
            device=[name for name, adapter in named if self.pool.is_resident(adapter)],
            host=[name for name, adapter in named if self.host_cache.is_in_memory(adapter)],
        )

    def find(self, lora_id: int) -> Adapter | None:
        registration = self._accounts.by_id.get(lora_id)
        return registration.adapter if registration else None

    def sync(self) -> None:
        """Free the adapters that nothing refers to, and give the pinned ones their places."""
        accounts = self._accounts
        with self._lock:
            unreferenced = list(accounts.unreferenced) if accounts.unreferenced else []
            accounts.unreferenced.difference_update(unreferenced)
            pinned = accounts.pins.take_adapters() if accounts.pins.has_changed else None
        self.host_cache.resume_fetches()
        for adapter in unreferenced:
            self.pool.drop(adapter)
            self.host_cache.drop(adapter)
        if pinned is not None:
            self._never_evict &= pinned
            self._never_evict |= pinned
            self._place_pinned()

    def reset_pool(self) -> None:
        """Take the device pool as empty, as it must be taken after a step has failed."""
        self.pool = PoolAllocator(self._limits, self.host_cache.fetch, self._never_evict)
        self._place_pinned()

    def sleep(self) -> None:
        """Stop using the device: wait for the reads in progress, and take the pool as empty.

        Until `wake_up`, adapters load to the host, and one that needs the base weights is refused.
        """
        self.sync()
        with self._loader.gate.shut():
            self._targets.is_asleep = True
        try:
            self.host_cache.unstage()
        except BaseException:
            self._targets.is_asleep = self._is_pool_asleep
            raise
        self._is_pool_asleep = True
        self.pool.clear()

    def wake_up(self, *, with_pool: bool = True) -> None:
        """The base weights are back and, unless told otherwise, so is the pool's memory."""
        self._targets.is_asleep = False
        if with_pool and self._is_pool_asleep:
            self.sync()
            self._is_pool_asleep = False
            self.pool.refill()

    def close(self) -> None:
        self.host_cache.close()

    def after_fork(self) -> None:
        """In a forked child, let go of what the parent's other threads held: they are not here."""
        self._lock = threading.Condition(threading.Lock())
        self._ids_being_read.clear()
        self._loader.make_locks()
        self.host_cache.after_fork()

    def _place_pinned(self) -> None:
        if not self._is_pool_asleep:
            self.pool.place_pinned()

    @contextlib.contextmanager
    def _registering(self, requests: Iterable[LoRARequest]) -> Iterator[dict[int, Registration]]:
        """Give these ids their adapters, held for the block. If one fails, no id changes."""
        wanted = _one_for_each_id(requests)
        if wanted and not self._is_enabled:
            name = repr(next(iter(wanted.values())).lora_name)
            raise AdapterError.refusing(name, ["enable_lora is False"])
        accounts = self._accounts
        with self._lock:
            # A new id is read once, however many requests come for it meanwhile.
            self._lock.wait_for(lambda: self._ids_being_read.isdisjoint(accounts.unknown(wanted)))
            new_ids = accounts.unknown(wanted)
            self._ids_being_read |= new_ids
            by_id = {each: accounts.by_id[each] for each in wanted if each not in new_ids}
            held = [accounts.hold(registration.adapter) for registration in by_id.values()]
        try:
            for lora_id, registration in by_id.items():
                self._warn_of_another_path(wanted[lora_id], registration)
            unread = [r for r in wanted.values() if r.load_inplace or r.lora_int_id not in by_id]
            fresh = self._read_all(unread, held) if unread else []
            with self._lock:
                for request, registration in zip(unread, fresh, strict=True):
                    accounts.check_new(request, registration.adapter)
                for request, registration in zip(unread, fresh, strict=True):
                    by_id[request.lora_int_id] = accounts.register(request, registration)
                    held.append(accounts.hold(by_id[request.lora_int_id].adapter))
            yield by_id
        finally:
            with self._lock:
                accounts.dereference(held)
                self._ids_being_read -= new_ids
                self._lock.notify_all()
                replaced = {adapter for adapter in held if adapter not in accounts.references}
            # Now, since any number of reloads may come before the next `sync`.
            for adapter in replaced:
                self.host_cache.drop(adapter)

    def _read_all(self, requests: Sequence[LoRARequest], held: list[Adapter]) -> list[Registration]:
        """Read on other threads, which the caller's autocast and default device do not reach."""
        # A collection could take longer than a read from memory. One from files may take minutes.
        is_brief = all(isinstance(request, InMemoryLoRARequest) for request in requests)
        with (
            gc_paused() if is_brief else contextlib.nullcontext(),
            ThreadPoolExecutor(_NUM_READERS, "compiled_lora-read") as readers,
        ):
            borrowed = [self._loader.borrow(request) for request in requests]
            return list(readers.map(functools.partial(self._read, held=held), requests, borrowed))

    def _read(
        self, request: LoRARequest, borrowed: TensorSource | None, held: list[Adapter]
    ) -> Registration:
        """Load an adapter into `host_cache`, with a reference that is noted in `held`."""
        loaded = self._loader.load(request, borrowed)
        path = os.fspath(request.lora_path)
        with refusing_failures(request):
            adds_tokens = (loaded.adapter.vocab_size or 0) > self._targets.vocab_size
            tokenizer = self._tokenizers.find(loaded.source, is_required=adds_tokens)
            if borrowed:
                adapter = self._keep_only_copy(request, loaded, held)
            else:
                adapter = self._intern(loaded.adapter, held)
                reload = functools.partial(self._loader.reload, request, loaded.source, adapter)
                self.host_cache.add(adapter, loaded.values, path, reload)
        if self._targets.tower:
            warn_of_another_processor(loaded.source, self._targets.tower.processor)
        if adapter is loaded.adapter:  # and not one that was loaded before
            for warning in loaded.warnings:
                logger.warning("the adapter %r: %s", request.lora_name, warning)
        return Registration(adapter, tokenizer, path, request.lora_name)

    def _intern(self, new: Adapter, held: list[Adapter]) -> Adapter:
        """The one adapter with this hash, held."""
        with self._lock:
            adapter = self._accounts.hold(new)
            held.append(adapter)
        return adapter

    def _keep_only_copy(
        self, request: LoRARequest, loaded: LoadedAdapter, held: list[Adapter]
    ) -> Adapter:
        """Find room for an adapter from tensors, unless its id has just these weights already."""
        with self._lock:
            known = self.find(request.lora_int_id)
            # Its two references are then its id's, and the one in `held`.
            is_unused = known in held and self._accounts.references[known] == 2
            if known:
                held.append(self._accounts.hold(known))
            unreferenced = list(self._accounts.unreferenced)
        for adapter in unreferenced:  # their room counts, though `sync` has yet to free it
            self.host_cache.drop(adapter)
        # So that many requests with load_inplace share one place in the pool, and their prefixes.
        if known and self._loader.is_repeat(loaded, known, self.host_cache.peek(known)):
            return known
        adapter = self._intern(loaded.adapter, held)
        if not self.host_cache.add_only_copy(adapter, loaded.values, known if is_unused else None):
            raise refusal(
                request,
                f"it has no files to be read from again, and neither host memory nor the disk has "
                f"room for its {loaded.values.nbytes:,} bytes: remove an adapter, or raise "
                "lora_host_memory_bytes, max_cpu_loras or lora_disk_bytes",
            )
        return adapter

    def _warn_of_another_path(self, request: LoRARequest, known: Registration) -> None:
        """Say once that a request does not get the adapter that its path names."""
        lora_id = request.lora_int_id
        path = os.fspath(request.lora_path)
        if request.load_inplace or path == known.path or lora_id in self._ids_warned_of:
            return
        if os.path.normpath(path) != os.path.normpath(known.path):
            self._ids_warned_of.add(lora_id)
            logger.warning(
                "lora_int_id %d stays the adapter from %r, and %r is not read: "
                "give that another id, or set load_inplace",
                lora_id,
                known.path,
                path,
            )


_managers: "weakref.WeakSet[AdapterManager]" = weakref.WeakSet()


def _after_fork() -> None:
    for manager in _managers:
        manager.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _one_for_each_id(requests: Iterable[LoRARequest]) -> dict[int, LoRARequest]:
    wanted: dict[int, LoRARequest] = {}
    for request in requests:
        other = wanted.setdefault(request.lora_int_id, request)
        if other.origin != request.origin:
            paths = f"{other.lora_path} and {request.lora_path}"
            message = f"lora_int_id {request.lora_int_id} is given to both {paths}"
            raise RequestError(message, "lora_request")
        if request.load_inplace:
            wanted[request.lora_int_id] = request
    return wanted
