"""lora_expand(linear(x), lora_shrink(x))  ->  fused_linear(x)

The expand then adds into the GEMM's accumulator, so the output is written once and never read
back, and the shrink runs beside the GEMM.
"""

from typing import Any

from torch import fx

from .linears import EXPAND, SHRINK, match_plain, replace_with_fused, rows_of
from .outcome import Outcome


def fuse_expand(graph: fx.Graph) -> Outcome:
    outcome = Outcome()
    for expand in graph.find_nodes(op="call_function", target=EXPAND):
        args: Any = expand.args
        base, shrink, b, tiles, spans, scales = args
        linear = match_plain(base)
        if linear is None:
            outcome.miss(expand, None, "what it adds to is not a linear's output")
        elif shrink.target is not SHRINK or shrink.args[2:] != (tiles, spans, scales):
            outcome.miss(expand, linear.weight, "it does not follow a shrink over the same tiles")
        elif rows_of(shrink.args[0]) != rows_of(linear.x):
            outcome.miss(expand, linear.weight, "the shrink and the linear read different inputs")
        elif len(base.users) > 1 or len(shrink.users) > 1:
            outcome.miss(expand, linear.weight, "another op reads the linear's or shrink's output")
        else:
            lora = (shrink.args[1], b, spans, scales)
            replace_with_fused(
                graph, [linear._replace(result=expand, tiles=tiles, lora=lora)], expand
            )
            outcome.rewrites += 1
    return outcome
