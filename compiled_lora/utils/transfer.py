"""Copies between host and device that do not make the host wait."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Start to copy numbers to the device, where later work on the stream will find them."""
    host = torch.as_tensor(values, dtype=dtype)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """Start to copy a tensor to the host. It may be read once the stream has got this far."""
    return tensor.to("cpu", non_blocking=True, copy=True)
