"""The collectives of tensor parallelism, as ops that a compiled graph can hold.

The rank comes from the current communicator, never from an argument, so all ranks run one graph.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from .layout import shard_start


class Communicator(Protocol):
    """One rank's connection to the others, through which these ops exchange tensors."""

    rank: int

    def all_reduce(self, tensor: Tensor, /) -> None:
        """Replace `tensor` with its sum over all ranks."""

    def all_gather(self, shards: Tensor, own: Tensor, /) -> None:
        """Fill shards[r] with rank r's `own`."""


_communicator: ContextVar[Communicator | None] = ContextVar("communicator", default=None)


@contextlib.contextmanager
def communicating(communicator: Communicator | None) -> Iterator[None]:
    """Run the collectives inside the `with` statement through this communicator.

    Without one, a rank is alone and only shapes are right: enough to trace and to warm up.
    """
    token = _communicator.set(communicator)
    try:
        yield
    finally:
        _communicator.reset(token)


@torch.library.custom_op("compiled_lora::all_reduce", mutates_args=())
def all_reduce(x: Tensor) -> Tensor:
    """The sum of every rank's x."""
    total = x.clone(memory_format=torch.contiguous_format)
    if communicator := _communicator.get():
        communicator.all_reduce(total)
    return total


@torch.library.custom_op("compiled_lora::all_gather", mutates_args=())
def all_gather(x: Tensor, ranks: int, length: int) -> Tensor:
    """Join every rank's shard x into `length` columns. The last shards may overlap."""
    shards = x.expand(ranks, *x.shape)
    if communicator := _communicator.get():
        shards = x.new_empty(shards.shape)
        communicator.all_gather(shards, x.contiguous())
    size = x.shape[-1]
    overlaps = (rank * size - shard_start(rank, size, length) for rank in range(ranks))
    columns = [shard[..., overlap:] for shard, overlap in zip(shards, overlaps, strict=True)]
    return torch.cat(columns, -1)


@torch.library.custom_op("compiled_lora::take_shard", mutates_args=())
def take_shard(x: Tensor, size: int) -> Tensor:
    """This rank's shard of x: `size` of its columns."""
    communicator = _communicator.get()
    rank = communicator.rank if communicator else 0
    return x.narrow(-1, rank * size, size).clone(memory_format=torch.contiguous_format)


@all_reduce.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@all_gather.register_fake
def _(x: Tensor, ranks: int, length: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], length)


@take_shard.register_fake
def _(x: Tensor, size: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], size)
