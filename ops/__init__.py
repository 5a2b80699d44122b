"""The custom ops that compiled graphs call: Triton kernels on a GPU, plain PyTorch elsewhere.

They know tensors and nothing else, and are opaque to torch.compile. `lora_linear` and
`gate_linear` are the supported ops for your own models. The rest are the engine's, and their
signatures may change between releases.

Each of these words has one meaning here:

    tile     `TILE_RANK` ranks of an adapter's A and B: the unit in which adapters are stored
    span     the range of tiles that one row uses
    slice    one of the weights of a fused linear, such as q, k or v
    pair     a token and one of the experts that it chose
    segment  consecutive rows of one sequence, which attention takes together
    page     `PAGE_SIZE` slots of the KV cache
    shard    a rank's part of a tensor, in tensor parallelism
    block    the part of a tensor that one program of a kernel works on at a time
"""

if __name__ != "compiled_lora.ops":
    raise ImportError("import compiled_lora.ops: a second name would register every op twice")

from .gate import gate_linear
from .indexed import lora_linear

__all__ = ["gate_linear", "lora_linear"]
