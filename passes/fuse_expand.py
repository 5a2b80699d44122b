"""Moves LoRA into the base GEMM.

    lora_expand(linear(x), lora_shrink(x))  ->  fused_linear(x)

The expand then adds into the GEMM's accumulator, so the output is written once and never read
back, and the shrink runs beside the GEMM. A `quantized_linear` takes its adapters in the same way.
"""

from torch import fx

from .linears import LoRAInputs, input_key, match_base, replace_with_fused
from .nodes import as_node
from .outcome import Outcome
from .targets import LORA_EXPAND, LORA_SHRINK


def fuse_expand(graph: fx.Graph) -> Outcome:
    """Fuse each expand with its shrink and the linear that it adds to."""
    outcome = Outcome()
    for expand in graph.find_nodes(op="call_function", target=LORA_EXPAND):
        base, shrink, b, tile_table, spans, scales = map(as_node, expand.args)
        linear = match_base(base)
        if linear is None:
            outcome.miss(expand, None, "what it adds to is not a linear's output")
        elif shrink.target is not LORA_SHRINK or shrink.args[2:] != (tile_table, spans, scales):
            outcome.miss(expand, linear.weight, "it does not follow a shrink over the same tiles")
        elif input_key(as_node(shrink.args[0])) != input_key(linear.x):
            outcome.miss(expand, linear.weight, "the shrink and the linear read different inputs")
        elif len(base.users) > 1 or len(shrink.users) > 1:
            outcome.miss(expand, linear.weight, "another op reads the linear's or shrink's output")
        else:
            lora = LoRAInputs(a=as_node(shrink.args[1]), b=b, spans=spans, scales=scales)
            adapted = linear._replace(result=expand, tile_table=tile_table, lora=lora)
            replace_with_fused([adapted], before=expand)
            outcome.rewrites += 1
    return outcome
