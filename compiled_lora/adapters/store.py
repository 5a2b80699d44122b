"""The adapters held in host memory."""

import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from ..errors import AdapterError
from ..request import LoRARequest
from ..step import Adapter
from . import files, settings
from .matching import match
from .packing import pack

_READERS = 8


def read_adapter(request: LoRARequest, linears: Mapping[str, Tensor]) -> Adapter:
    """Read and check an adapter, or raise AdapterError with all that is wrong with it."""
    reasons: list[str] = []
    try:
        folder = files.locate(request.lora_path)
        parsed = settings.parse(files.read_config(folder), reasons)
        if parsed is not None:
            deltas = match(files.read_tensors(folder), parsed, linears, reasons)
            if not reasons:
                adapter = pack(deltas, linears, reasons)
    except files.UnreadableError as error:
        reasons.append(str(error))
    if reasons:
        raise AdapterError.refusing(f"{request.lora_name!r} ({request.lora_path})", reasons)
    return adapter


class AdapterStore:
    def __init__(self, linears: Mapping[str, Tensor]) -> None:
        self._linears = linears
        self._by_id: dict[int, Adapter] = {}
        self._by_key: weakref.WeakValueDictionary[bytes, Adapter] = weakref.WeakValueDictionary()

    def load(self, requests: Iterable[LoRARequest]) -> dict[int, Adapter]:
        """The adapter of each id, reading in parallel those that are new or to be reloaded."""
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
        unread = [r for r in wanted.values() if r.load_inplace or r.lora_int_id not in self._by_id]
        with ThreadPoolExecutor(_READERS) as readers:
            adapters = list(readers.map(lambda r: read_adapter(r, self._linears), unread))
        for request, adapter in zip(unread, adapters, strict=True):
            self._by_id[request.lora_int_id] = self._by_key.setdefault(adapter.key, adapter)
        return {lora_id: self._by_id[lora_id] for lora_id in wanted}
