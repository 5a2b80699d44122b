"""The KV cache's tensors on the device, and the ops that read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Generic, TypeVar

import torch
from torch import Tensor

from ..ops import attention  # noqa: F401 (registers the op)
from ..ops.layout import PAGE_SIZE
from .spec import LayerGroup, LayerSpec

BOUNDARY_OPS: Final[Mapping[str, Callable[..., None]]] = {
    "paged_attention": torch.ops.compiled_lora.paged_attention.default,
}
"""The ops that tell a step's requests apart. The compiler splits a model's graph at them."""

_Spec = TypeVar("_Spec", bound=LayerSpec)


@dataclass(frozen=True)
class LayerCache(Generic[_Spec]):
    """One layer's storage. A token's entry is at its slot: page * PAGE_SIZE + its offset."""

    spec: _Spec
    tensors: Mapping[str, Tensor]
    """Those that the spec names, each with a row for every slot."""


def page_bytes(groups: Sequence[LayerGroup], dtype: torch.dtype) -> int:
    """What one page number costs, over all layers."""
    return PAGE_SIZE * dtype.itemsize * sum(group.elements_per_token for group in groups)


def allocate_kv_cache(
    groups: Sequence[LayerGroup], num_pages: int, dtype: torch.dtype, device: torch.device
) -> dict[str, LayerCache[LayerSpec]]:
    """Storage by layer name, for pages 1 to `num_pages` and for page 0, where padding writes."""
    num_slots = (num_pages + 1) * PAGE_SIZE

    def allocate(spec: LayerSpec) -> LayerCache[LayerSpec]:
        tensors = {
            name: torch.empty(num_slots, *shape, dtype=dtype, device=device)
            for name, shape in spec.token_shapes().items()
        }
        return LayerCache(spec, tensors)

    return {name: allocate(group.spec) for group in groups for name in group.layer_names}
