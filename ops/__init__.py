"""Opaque custom ops: Triton on a GPU, PyTorch elsewhere. They know tensors and nothing else.

`lora_linear` is the supported op for your own models. The engine's ops are in `lora` and
`attention`, and their signatures may change between releases.
"""

if __name__ != "compiled_lora.ops":
    raise ImportError("import compiled_lora.ops: a second name would register every op twice")

from .indexed import lora_linear

__all__ = ["lora_linear"]
