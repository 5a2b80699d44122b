"""lora_expand(linear(x), lora_shrink(x))  ->  fused_linear(x)

The expand then adds into the GEMM's accumulator, so the output is written once and never read
back, and the shrink runs beside the GEMM.
"""

from typing import Any

from torch import fx

from .linears import EXPAND, SHRINK, match_plain, replace_with_fused, rows_of


def fuse_expand(graph: fx.Graph) -> int:
    rewrites = 0
    for expand in graph.find_nodes(op="call_function", target=EXPAND):
        args: Any = expand.args
        base, shrink, b, tiles, spans, scales = args
        linear = match_plain(base)
        if linear is None or shrink.target is not SHRINK:
            continue
        x, a, *routing = shrink.args
        if rows_of(x) != rows_of(linear.x) or routing != [tiles, spans, scales]:
            continue
        # Whatever else reads these would keep them alive, and their work would be done twice.
        if len(base.users) > 1 or len(shrink.users) > 1:
            continue
        fused = linear._replace(result=expand, tiles=tiles, lora=(a, b, spans, scales))
        replace_with_fused(graph, [fused], before=expand)
        rewrites += 1
    return rewrites
