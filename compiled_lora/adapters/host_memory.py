"""Host buffers of exact size. torch's pinned ones round up to a power of two, and stay."""

import logging
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_FOR_EVERY_DEVICE = 1


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned if `device` is a GPU, and returned to the system with the tensor."""
    memory = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, np.uint8)
    if device.type == "cuda":
        runtime, address = torch.cuda.cudart(), array.ctypes.data
        with torch.cuda.device(device):
            status = runtime.cudaHostRegister(address, array.nbytes, _FOR_EVERY_DEVICE)
        if status == runtime.cudaError.success:
            weakref.finalize(array, runtime.cudaHostUnregister, address).atexit = False
        else:
            logger.warning("an adapter cannot be pinned, so its uploads hold steps up: %s", status)
    return torch.from_numpy(array).view(dtype)


def as_bytes(values: Tensor) -> memoryview:
    return values.view(torch.uint8).numpy().data
