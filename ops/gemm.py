"""The vendor library's GEMM, called so that each row's result depends on that row alone."""

from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

Linear: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A function that takes what `F.linear` does."""

_AMX_TILE_WIDTH = 32


def isolated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, in which NaN or infinity in one row cannot reach another's result.

    On a CPU with AMX, a 16-bit GEMM fills a row's last, partial tile from the start of the next
    row, and multiplies that by zero. Only its first operand is read so: put the weight there.
    """
    if x.device.type != "cpu" or x.dtype.itemsize != 2 or x.shape[-1] % _AMX_TILE_WIDTH == 0:
        return F.linear(x, weight, bias)
    return weight_first_linear(x, weight, bias)


def weight_first_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, computed as (weight x^T)^T."""
    columns = x.reshape(-1, x.shape[-1]).T
    y = torch.mm(weight, columns) if bias is None else torch.addmm(bias[:, None], weight, columns)
    return y.T.contiguous().view(*x.shape[:-1], weight.shape[0])
