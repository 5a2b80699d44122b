"""The custom ops that compiled graphs call: Triton kernels on a GPU, plain PyTorch elsewhere.

They know tensors and nothing else, and are opaque to torch.compile. `lora_linear` and
`gate_linear` are the supported ops for your own models. The rest are the engine's, and their
signatures may change between releases.

They use the words of the glossary in docs/architecture.md, and these:

    code        a quantised weight's 4 or 8 bits for one value
    pair        a token and one of the experts that it chose
    run         all of one sequence's rows in a step: see `ops.recurrent`
    slice       one of the weights of a fused linear, such as q, k or v
    stripe      128 inputs whose 4-bit codes are packed together: see `ops.packed`
    tile table  where each of a step's tiles is stored, for one slice: see `ops.lora`
"""

if __name__ != "compiled_lora.ops":
    raise ImportError("import compiled_lora.ops: a second name would register every op twice")

from .gate import gate_linear
from .indexed import lora_linear

__all__ = ["gate_linear", "lora_linear"]
