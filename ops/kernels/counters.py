"""Memory through which the programs of a launch coordinate."""

import functools
from typing import Final, NamedTuple

import torch
from torch import Tensor

MAX_COUNTERS: Final = 2**12
"""Of each kind. So many programs fill any GPU without dividing their work further."""


class Counters(NamedTuple):
    """int32 [MAX_COUNTERS] for each kind of kernel, since one may run beside another.

    All but `handover` hold zeros between launches.
    """

    gemm: Tensor
    shrink: Tensor
    decode: Tensor
    prefill: Tensor
    handover: Tensor

    @staticmethod
    def of(device: torch.device) -> "Counters":
        """The current stream's, since launches on two streams may overlap."""
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        return _allocate(device, stream)


@functools.cache
def _allocate(device: torch.device, stream: int) -> Counters:
    shape = (len(Counters._fields), MAX_COUNTERS)
    return Counters(*torch.zeros(shape, dtype=torch.int32, device=device))
