"""linear(x, w1), linear(x, w2), ...  ->  fused_linear(x, [w1, w2, ...])

Siblings such as q, k and v then share one launch and fill the GPU together. The op takes the
weights as a list, so none is copied.
"""

from collections.abc import Hashable

from torch import fx

from ..ops.layout import MAX_SLICES
from .linears import Linear, match_fused, match_plain, replace_with_fused, rows_of, value


def merge_linears(graph: fx.Graph) -> int:
    families: dict[Hashable, list[tuple[fx.Node, Linear]]] = {}
    for node in graph.nodes:
        linear = match_fused(node) or match_plain(node)
        if linear is not None and _can_run_earlier(linear):
            tile_stride = linear.tiles and value(linear.tiles).stride()
            key = (rows_of(linear.x), linear.bias is None, str(tile_stride), linear.lora)
            families.setdefault(key, []).append((node, linear))
    rewrites = 0
    for family in families.values():
        for start in range(0, len(family) - 1, MAX_SLICES):
            nodes, linears = zip(*family[start : start + MAX_SLICES], strict=True)
            # An earlier rewrite may have replaced the node that gives x.
            first = match_fused(nodes[0]) or match_plain(nodes[0])
            assert first is not None
            replace_with_fused(graph, [first, *linears[1:]], before=nodes[0])
            rewrites += 1
    return rewrites


def _can_run_earlier(linear: Linear) -> bool:
    """All siblings run where the first did, so what they do not share must exist from the start."""
    own = (linear.weight, linear.bias, linear.tiles)
    return all(node is None or node.op == "placeholder" for node in own)
