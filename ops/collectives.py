"""What joins the ranks' shares of a linear. No rank's number reaches a graph, so all run one."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from .layout import shard_start


class Communicator(Protocol):
    rank: int

    def all_reduce(self, tensor: Tensor) -> None: ...

    def all_gather(self, shares: Tensor, own: Tensor) -> None: ...


_peers: ContextVar[Communicator | None] = ContextVar("peers", default=None)


@contextlib.contextmanager
def communicating(peers: Communicator | None) -> Iterator[None]:
    """Outside this, a rank is alone and only shapes are right: enough to trace and to warm up."""
    token = _peers.set(peers)
    try:
        yield
    finally:
        _peers.reset(token)


@torch.library.custom_op("compiled_lora::all_reduce", mutates_args=())
def all_reduce(x: Tensor) -> Tensor:
    """The sum of every rank's x."""
    total = x.clone(memory_format=torch.contiguous_format)
    if peers := _peers.get():
        peers.all_reduce(total)
    return total


@torch.library.custom_op("compiled_lora::all_gather", mutates_args=())
def all_gather(x: Tensor, ranks: int, length: int) -> Tensor:
    """The `length` columns of which each rank's x is a share. The last shares may overlap."""
    shares, size = x.expand(ranks, *x.shape), x.shape[-1]
    if peers := _peers.get():
        shares = x.new_empty(shares.shape)
        peers.all_gather(shares, x.contiguous())
    repeated = (rank * size - shard_start(rank, size, length) for rank in range(ranks))
    return torch.cat([share[..., skip:] for share, skip in zip(shares, repeated, strict=True)], -1)


@torch.library.custom_op("compiled_lora::take_shard", mutates_args=())
def take_shard(x: Tensor, size: int) -> Tensor:
    """This rank's columns."""
    rank = peers.rank if (peers := _peers.get()) else 0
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
