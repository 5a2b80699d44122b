"""Makes the many small copies that pack an adapter, in batches and on any device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.parallel import parallel_map

_BATCH_ELEMENTS = 2**20
"""Enough that threads seldom meet at the GIL, which each takes again after every call."""
_GPU_BATCH_ELEMENTS = 2**24
"""Bounds the temporaries that hold a batch's products."""


class Copy(NamedTuple):
    """target = scale * source, rounded once. The two have one shape."""

    source: Tensor
    target: Tensor
    scale: float = 1.0


def copy_all(copies: Iterable[Copy], device: torch.device) -> None:
    """Make copies whose targets lie apart on `device`: on a CPU's cores, or in a GPU's stream."""
    if device.type == "cpu":
        parallel_map(_copy_batch, _batches(copies, _BATCH_ELEMENTS))
    else:
        for batch in _batches(copies, _GPU_BATCH_ELEMENTS):
            _launch_batch(batch)


def _batches(copies: Iterable[Copy], batch_elements: int) -> Iterator[list[Copy]]:
    batch: list[Copy] = []
    num_elements = 0
    for copy in copies:
        for part in _divide(copy, batch_elements):
            batch.append(part)
            num_elements += part.source.numel()
            if num_elements >= batch_elements:
                yield batch
                batch = []
                num_elements = 0
    if batch:
        yield batch


def _divide(copy: Copy, batch_elements: int) -> list[Copy]:
    """A copy in parts that each fit a batch, or else have one row."""
    if copy.source.numel() <= batch_elements:
        return [copy]
    num_rows = max(batch_elements * len(copy.source) // copy.source.numel(), 1)
    parts = zip(copy.source.split(num_rows), copy.target.split(num_rows), strict=True)
    return [Copy(source, target, copy.scale) for source, target in parts]


def _launch_batch(batch: Sequence[Copy]) -> None:
    """Make alike copies together. One that is strided or of another type would split them all."""
    alike: defaultdict[tuple[torch.dtype, torch.dtype, float], list[Copy]] = defaultdict(list)
    singly = []
    for copy in batch:
        source, target, scale = copy
        is_dense = source.is_contiguous() and target.is_contiguous()
        if is_dense and (scale == 1 or source.dtype in (target.dtype, torch.float32)):
            alike[source.dtype, target.dtype, scale].append(copy)
        else:
            singly.append(copy)
    for (_, _, scale), group in alike.items():
        sources = [copy.source for copy in group]
        if scale != 1:  # a GPU multiplies in float32, whatever the tensors' type
            sources = list(torch._foreach_mul(sources, scale))
        torch._foreach_copy_([copy.target for copy in group], sources)
    _copy_batch(singly)


def _copy_batch(batch: Sequence[Copy]) -> None:
    if plain := [copy for copy in batch if copy.scale == 1]:
        torch._foreach_copy_([copy.target for copy in plain], [copy.source for copy in plain])
    for source, target, scale in batch:
        if scale != 1:  # not by `_foreach_mul_`, which on a CPU rounds the scale to its type
            if source.dtype not in (target.dtype, torch.float32):
                source = source.float()  # in a narrower type, the product would be rounded twice
            torch.mul(source, scale, out=target)
