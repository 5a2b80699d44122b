"""Which weights each id names, and when weights are no longer needed."""

import dataclasses
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from ..request import LoRARequest
from ..step import Adapter
from ..targets import Targets
from .files import UnreadableError
from .reading import read_adapter, refusal
from .tiers import Tiers
from .tokenizer import Tokenizers

_READERS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Lease:
    """An adapter's weights are kept for as long as an id or a request refers to its one lease."""

    adapter: Adapter


class Loaded(NamedTuple):
    lease: Lease
    tokenizer: Any
    """None if the model's serves."""


class Registry:
    """Safe on any thread."""

    def __init__(self, targets: Targets, pool_size: int, tiers: Tiers, tokenizer: Any) -> None:
        self._read = functools.partial(read_adapter, targets=targets, pool_size=pool_size)
        self._vocab_size = len(targets.head.weight)
        self._tiers, self._tokenizers = tiers, Tokenizers(tokenizer)
        self._lock = threading.Lock()
        self._by_id: dict[int, Loaded] = {}
        self._by_key: weakref.WeakValueDictionary[bytes, Lease] = weakref.WeakValueDictionary()
        self.retired: deque[Adapter] = deque()
        """Adapters whose lease has ended, for the engine to free."""

    def ids(self) -> set[int]:
        with self._lock:
            return set(self._by_id)

    def get(self, lora_id: int) -> Loaded | None:
        return self._by_id.get(lora_id)

    def remove(self, lora_id: int) -> bool:
        with self._lock:
            return self._by_id.pop(lora_id, None) is not None

    def load(
        self, requests: Iterable[LoRARequest], check: Callable[[Adapter, LoRARequest], None]
    ) -> dict[int, Loaded]:
        """Reads, in parallel, those that are new or to be reloaded. If one fails, no id changes."""
        wanted = _by_id(requests)
        with self._lock:
            known = {i: self._by_id[i] for i in wanted.keys() & self._by_id.keys()}
        unread = [r for r in wanted.values() if r.load_inplace or r.lora_int_id not in known]
        with ThreadPoolExecutor(_READERS, "compiled_lora-read") as readers:
            fresh = dict(zip(unread, readers.map(self._load_one, unread), strict=True))
        for request, loaded in fresh.items():
            check(loaded.lease.adapter, request)
        with self._lock:
            for request, loaded in fresh.items():
                # Another thread may have given a new id its weights first.
                if request.load_inplace or request.lora_int_id not in self._by_id:
                    self._by_id[request.lora_int_id] = loaded
                known[request.lora_int_id] = self._by_id[request.lora_int_id]
        return known

    def _load_one(self, request: LoRARequest) -> Loaded:
        adapter, values, folder, _ = self._read(request)
        try:
            has_new_tokens = (adapter.vocab_size or 0) > self._vocab_size
            tokenizer = self._tokenizers.of(folder, has_new_tokens=has_new_tokens)
        except UnreadableError as error:
            raise refusal(request, str(error)) from error
        with self._lock:
            if (lease := self._by_key.get(adapter.key)) is None:
                lease = self._by_key[adapter.key] = Lease(adapter)
                weakref.finalize(lease, self.retired.append, adapter)
        source = dataclasses.replace(request, lora_path=folder.absolute())
        self._tiers.add(
            lease.adapter, values, functools.partial(_reread, self._read, source, adapter.key)
        )
        return Loaded(lease, tokenizer)


def _reread(read: Callable[[LoRARequest], Any], request: LoRARequest, key: bytes) -> Tensor:
    reading = read(request)
    if reading.adapter.key != key:
        raise refusal(
            request,
            "its files have changed, and the weights that were loaded have been evicted: "
            "reload it with load_inplace, or raise lora_disk_bytes",
        )
    values: Tensor = reading.values
    return values


def _by_id(requests: Iterable[LoRARequest]) -> dict[int, LoRARequest]:
    wanted: dict[int, LoRARequest] = {}
    for request in requests:
        other = wanted.setdefault(request.lora_int_id, request)
        if str(other.lora_path) != str(request.lora_path):
            raise ValueError(
                f"lora_int_id {request.lora_int_id} is given to both {other.lora_path} "
                f"and {request.lora_path}"
            )
        if request.load_inplace:
            wanted[request.lora_int_id] = request
    return wanted
