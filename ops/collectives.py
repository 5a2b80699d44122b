"""What joins the ranks' shares of a linear. No rank's number reaches a graph, so all run one."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from .layout import share_start


class Peers(Protocol):
    rank: int

    def add_up(self, tensor: Tensor) -> None: ...

    def gather(self, shares: Tensor, own: Tensor) -> None: ...


_peers: ContextVar[Peers | None] = ContextVar("peers", default=None)


@contextlib.contextmanager
def among(peers: Peers | None) -> Iterator[None]:
    """Outside this, a rank is alone and only shapes are right: enough to trace and to warm up."""
    token = _peers.set(peers)
    try:
        yield
    finally:
        _peers.reset(token)


@torch.library.custom_op("compiled_lora::sum_shares", mutates_args=())
def sum_shares(x: Tensor) -> Tensor:
    """The sum of every rank's x."""
    total = x.clone(memory_format=torch.contiguous_format)
    if peers := _peers.get():
        peers.add_up(total)
    return total


@torch.library.custom_op("compiled_lora::join_shares", mutates_args=())
def join_shares(x: Tensor, ranks: int, length: int) -> Tensor:
    """The `length` columns of which each rank's x is a share. The last shares may overlap."""
    shares, size = x.expand(ranks, *x.shape), x.shape[-1]
    if peers := _peers.get():
        shares = x.new_empty(shares.shape)
        peers.gather(shares, x.contiguous())
    repeated = (rank * size - share_start(rank, size, length) for rank in range(ranks))
    return torch.cat([share[..., skip:] for share, skip in zip(shares, repeated, strict=True)], -1)


@torch.library.custom_op("compiled_lora::take_share", mutates_args=())
def take_share(x: Tensor, size: int) -> Tensor:
    """This rank's columns."""
    rank = peers.rank if (peers := _peers.get()) else 0
    return x.narrow(-1, rank * size, size).clone(memory_format=torch.contiguous_format)


@sum_shares.register_fake
def _(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@join_shares.register_fake
def _(x: Tensor, ranks: int, length: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], length)


@take_share.register_fake
def _(x: Tensor, size: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], size)
