"""Makes the many small copies that pack an adapter, in batches and on any device."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.parallel import parallel_map

_BATCH_ELEMENTS = 2**20
"""Enough that threads seldom meet at the GIL, which each takes again after every call."""


class Copy(NamedTuple):
    """target = scale * source, rounded once. The two have one shape."""

    source: Tensor
    target: Tensor
    scale: float = 1.0


def copy_all(copies: Iterable[Copy], device: torch.device) -> None:
    """Make copies whose targets lie apart on `device`: on a CPU's cores, or in a GPU's stream."""
    if device.type == "cpu":
        parallel_map(_copy_batch, _batches(copies))
    else:
        _copy_batch(list(copies))


def _batches(copies: Iterable[Copy]) -> Iterator[list[Copy]]:
    batch: list[Copy] = []
    num_elements = 0
    for copy in copies:
        for part in _divide(copy):
            batch.append(part)
            num_elements += part.source.numel()
            if num_elements >= _BATCH_ELEMENTS:
                yield batch
                batch = []
                num_elements = 0
    if batch:
        yield batch


def _divide(copy: Copy) -> list[Copy]:
    """A copy in parts that each fit a batch, or else have one row."""
    if copy.source.numel() <= _BATCH_ELEMENTS:
        return [copy]
    num_rows = max(_BATCH_ELEMENTS * len(copy.source) // copy.source.numel(), 1)
    parts = zip(copy.source.split(num_rows), copy.target.split(num_rows), strict=True)
    return [Copy(source, target, copy.scale) for source, target in parts]


def _copy_batch(batch: Sequence[Copy]) -> None:
    if plain := [copy for copy in batch if copy.scale == 1]:
        torch._foreach_copy_([copy.target for copy in plain], [copy.source for copy in plain])
    for source, target, scale in batch:
        if scale != 1:  # not by `_foreach_mul_`, which may round the scale to the target's type
            if source.dtype not in (target.dtype, torch.float32):
                source = source.float()  # in a narrower type, the product would be rounded twice
            torch.mul(source, scale, out=target)
