"""linear(x, w1), linear(x, w2), ...  ->  fused_linear(x, [w1, w2, ...])

Siblings such as q, k and v then share one launch and fill the GPU together. The op takes the
weights as a list, so none is copied.
"""

from collections import Counter
from collections.abc import Hashable

from torch import fx

from ..ops.layout import MAX_SLICES
from .linears import match, replace_with_fused, rows_of, value
from .outcome import Outcome


def merge_linears(graph: fx.Graph) -> Outcome:
    outcome = Outcome()
    for family in _families(graph, outcome):
        for start in range(0, len(family) - 1, MAX_SLICES):
            nodes = family[start : start + MAX_SLICES]
            # Matched afresh, since an earlier rewrite may have replaced the node that gives x.
            replace_with_fused(graph, list(filter(None, map(match, nodes))), before=nodes[0])
            outcome.rewrites += 1
    return outcome


def _families(graph: fx.Graph, outcome: Outcome) -> list[list[fx.Node]]:
    linears = {node: linear for node in graph.nodes if (linear := match(node))}
    readers = Counter(rows_of(linear.x) for linear in linears.values())
    families: dict[Hashable, list[fx.Node]] = {}
    for node, (_, x, weight, bias, tiles, lora) in linears.items():
        if readers[rows_of(x)] == 1:
            outcome.miss(node, weight, "no other linear reads its input")
        # All siblings run where the first did, so what they do not share must exist by then.
        elif any(own and own.op != "placeholder" for own in (weight, bias, tiles)):
            outcome.miss(node, weight, "its weight, bias or tiles are computed in the graph")
        else:
            key = (rows_of(x), bias is None, tiles and str(value(tiles).stride()), lora)
            families.setdefault(key, []).append(node)
    for family in families.values():
        if len(family) % MAX_SLICES == 1:
            reason = "its siblings differ in bias or LoRA" if len(family) == 1 else "the op is full"
            outcome.miss(family[-1], linears[family[-1]].weight, reason)
    return list(families.values())
