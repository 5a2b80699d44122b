"""Opaque custom ops: Triton on a GPU, PyTorch elsewhere. They know tensors and nothing else.

`lora_linear` and `gate_linear` are the supported ops for your own models. The rest are the
engine's, and their signatures may change between releases.
"""

if __name__ != "compiled_lora.ops":
    raise ImportError("import compiled_lora.ops: a second name would register every op twice")

from .gate import gate_linear
from .indexed import lora_linear

__all__ = ["gate_linear", "lora_linear"]
