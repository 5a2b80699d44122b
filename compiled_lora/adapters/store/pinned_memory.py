"""Page-locked host buffers of exact size. torch's own round up to a power of two, and stay."""

import contextlib
import logging
import mmap
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...utils.parallel import parallel_map, pieces

logger = logging.getLogger(__name__)

_FOR_EVERY_DEVICE = 1
_BYTES_TOUCHED_AT_ONCE = 2**22


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A buffer to upload from: page-locked if `device` is a GPU, and freed with the tensor."""
    array = _allocate(size * dtype.itemsize)
    if device.type == "cuda":
        runtime = torch.cuda.cudart()
        address = array.ctypes.data
        with torch.cuda.device(device):
            status = runtime.cudaHostRegister(address, array.nbytes, _FOR_EVERY_DEVICE)
        if status == runtime.cudaError.success:
            weakref.finalize(array, runtime.cudaHostUnregister, address).atexit = False
        else:
            _clear_last_error(device)
            logger.warning(
                "weights on the host are not page-locked, so they upload slowly: %s", status
            )
    return torch.from_numpy(array).view(dtype)


def _allocate(num_bytes: int) -> NDArray[np.uint8]:
    """Zeros whose pages are in place. CUDA would fault them in one by one, under its lock."""
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # this system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    parts = [array[piece] for piece in pieces(num_bytes, _BYTES_TOUCHED_AT_ONCE)]
    parallel_map(lambda part: np.copyto(part[:: mmap.PAGESIZE], 0), parts)
    return array


def _clear_last_error(device: torch.device) -> None:
    """CUDA keeps a failed call's error, and torch would raise it at this thread's next launch.

    torch has no binding of cudaGetLastError, but calls it after each launch: so make one.
    """
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)


def as_bytes(values: Tensor) -> memoryview:
    """A host tensor's memory, with no copy."""
    return values.view(torch.uint8).numpy().data
