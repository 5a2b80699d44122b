"""The KV cache's tensors on the device, and the ops that read them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

import torch
from torch import Tensor

from ..ops import attention, recurrent  # noqa: F401 (registers the ops)
from ..ops.layout import PAGE_SIZE
from ..utils.transfer import to_device
from .layout import PageLayout
from .page_table import Copy, Fork
from .spec import AttentionSpec, KVScales, LayerSpec, SharedAttentionSpec

BOUNDARY_OPS: Final[Mapping[str, Callable[..., None]]] = {
    name: getattr(torch.ops.compiled_lora, name).default
    for name in ("paged_attention", "causal_conv", "gated_delta_rule", "selective_scan")
}
"""The ops that tell a step's requests apart. The compiler splits a model's graph at them."""

FP8_STORAGE: Final = torch.uint8
"""The dtype of an FP8 cache's banks, which hold e4m3 as bytes."""
_UNSCALED: Final = KVScales(key=1.0, value=1.0)
_MAX_COPIES = 32
"""Pages or states of one tensor at a time, which bounds the memory that they pass through."""


@dataclass(frozen=True)
class LayerCache:
    """One layer's storage. It names no layer, so that layers trace alike."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """The spec's per-token tensors. A token's entry is at its slot: page * PAGE_SIZE + offset."""
    states: tuple[Tensor, ...] = ()
    """The spec's states in order, each with a row for every state slot."""
    group: int = 0
    """Its column of the page table."""
    sliding_window: int = 0
    is_two_way: bool = False
    is_shared: bool = False
    """Whether another layer writes the tensors."""
    kv_scales: Tensor | None = None
    """For FP8 keys and values: their `KVScales`, as a tensor so that layers trace alike."""


def page_bytes(layout: PageLayout, dtype: torch.dtype) -> int:
    """What one page costs."""
    return PAGE_SIZE * dtype.itemsize * sum(layout.bank_widths)


def state_slot_bytes(specs: Mapping[str, LayerSpec]) -> int:
    """What one state slot costs, over all layers."""
    states = (state for spec in specs.values() for state in spec.request_states())
    return sum(math.prod(state.shape) * getattr(torch, state.dtype).itemsize for state in states)


def allocate_kv_cache(
    specs: Mapping[str, LayerSpec],
    layout: PageLayout,
    num_pages: int,
    num_state_slots: int,
    dtype: torch.dtype,
    device: torch.device,
    kv_scales: Mapping[str, KVScales] | None = None,
) -> dict[str, LayerCache]:
    """Storage by layer name. Pages and slots count from 1: padding writes to page 0.

    `dtype` is the pages'. If it is `FP8_STORAGE`, a layer that `kv_scales` omits has scales of 1.
    """
    num_slots = (num_pages + 1) * PAGE_SIZE
    # A GPU may read whole pages. NaN in a slot not yet written would send it down a slow path,
    # which rounds differently. On the CPU, untouched pages take no memory.
    allocate = torch.zeros if device.type == "cuda" else torch.empty
    banks = [allocate(num_slots, n, dtype=dtype, device=device) for n in layout.bank_widths]
    caches = {}
    for index, group in enumerate(layout.groups):
        for name, places in group.places.items():
            tensors = {}
            for own, shape in specs[name].token_shapes().items():
                columns = banks[places[own].bank].narrow(
                    1, places[own].first_column, math.prod(shape)
                )
                tensors[own] = columns.unflatten(1, shape).detach()
            scales = None
            if dtype == FP8_STORAGE and isinstance(specs[name], AttentionSpec):
                numbers = (kv_scales or {}).get(name, _UNSCALED)
                scales = torch.tensor(numbers, dtype=torch.float32, device=device)
            caches[name] = LayerCache(
                tensors,
                group=index,
                sliding_window=specs[name].sliding_window,
                is_two_way=specs[name].is_two_way,
                kv_scales=scales,
            )
    for name, spec in specs.items():
        if isinstance(spec, SharedAttentionSpec):
            caches[name] = dataclasses.replace(
                caches[spec.owner], is_shared=True, is_two_way=spec.is_two_way
            )
        elif spec.request_states():
            states = tuple(
                torch.empty(num_state_slots + 1, *shape, dtype=getattr(torch, kind), device=device)
                for shape, kind in spec.request_states()
            )
            caches[name] = LayerCache(states=states)
    return caches


class ForkCopier:
    """Copies pages and state slots within a KV cache, for the answers that share a prompt."""

    def __init__(self, caches: Mapping[str, LayerCache], num_pages: int) -> None:
        tensors = (tensor for cache in caches.values() for tensor in cache.tensors.values())
        in_each_bank = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        # Whole banks, as a row of wide words for each page: that takes the fewest, fastest copies.
        self._banks = [
            each.new_empty(0, dtype=torch.int64)
            .set_(each.untyped_storage())
            .view(num_pages + 1, -1)
            for each in in_each_bank.values()
        ]
        self._states = [state for cache in caches.values() for state in cache.states]

    def copy(self, forks: Sequence[Fork]) -> None:
        _copy_rows(self._banks, [copy for fork in forks for copy in fork.pages])
        _copy_rows(self._states, [copy for fork in forks for copy in fork.states])


def _copy_rows(tensors: Sequence[Tensor], copies: Sequence[Copy]) -> None:
    if not (tensors and copies):
        return
    for part in to_device(copies, torch.int64, tensors[0].device).split(_MAX_COPIES):
        sources, destinations = part.T.contiguous()
        for tensor in tensors:
            tensor.index_copy_(0, destinations, tensor.index_select(0, sources))
