"""The ways in which files store one quantised weight: a class for each, behind `Scheme`."""

from .base import SavedTensors, Scheme, Unpacked
from .bitsandbytes import Bitsandbytes
from .fp4 import Mxfp4, Nvfp4
from .fp8 import Fp8
from .int4 import Awq, Gptq, PackedInt4

__all__ = [
    "Awq",
    "Bitsandbytes",
    "Fp8",
    "Gptq",
    "Mxfp4",
    "Nvfp4",
    "PackedInt4",
    "SavedTensors",
    "Scheme",
    "Unpacked",
]
