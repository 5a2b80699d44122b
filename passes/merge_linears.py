"""Makes one op of the linears that read the same input.

    linear(x, w1), linear(x, w2), ...  ->  fused_linear(x, [w1, w2, ...])

Siblings such as q, k and v then share one launch and fill the GPU together. The op takes the
weights as a list, so none is copied.
"""

from collections import Counter
from collections.abc import Hashable

from torch import fx

from ..ops.layout import MAX_SLICES
from .linears import Linear, input_key, match_linear, replace_with_fused
from .nodes import is_input, value
from .outcome import Outcome


def merge_linears(graph: fx.Graph) -> Outcome:
    """Merge each group of siblings, up to `MAX_SLICES` of them in an op."""
    outcome = Outcome()
    for siblings in _group_siblings(graph, outcome):
        for start in range(0, len(siblings) - 1, MAX_SLICES):
            nodes = siblings[start : start + MAX_SLICES]
            # Matched afresh, since an earlier rewrite may have replaced the node that gives x.
            linears = [linear for linear in map(match_linear, nodes) if linear]
            replace_with_fused(linears, before=nodes[0])
            outcome.rewrites += 1
    return outcome


def _group_siblings(graph: fx.Graph, outcome: Outcome) -> list[list[fx.Node]]:
    """Group the linears that one op could compute, and record a miss for each that is left over."""
    linears = {node: linear for node in graph.nodes if (linear := match_linear(node))}
    readers = Counter(input_key(linear.x) for linear in linears.values())
    groups: dict[Hashable, list[fx.Node]] = {}
    for node, linear in linears.items():
        if readers[input_key(linear.x)] == 1:
            outcome.miss(node, linear.weight, "no other linear reads its input")
        # All siblings run where the first did, so what they do not share must exist by then.
        elif not all(map(is_input, _own_tensors(linear))):
            outcome.miss(node, linear.weight, "its weight, bias or tiles are computed in the graph")
        else:
            groups.setdefault(_sibling_key(linear), []).append(node)
    for group in groups.values():
        if len(group) % MAX_SLICES == 1:
            is_alone = len(group) == 1
            reason = "its siblings differ in bias, LoRA or format" if is_alone else "the op is full"
            outcome.miss(group[-1], linears[group[-1]].weight, reason)
    return list(groups.values())


def _own_tensors(linear: Linear) -> list[fx.Node]:
    weight = linear.quantization.weight if linear.quantization else [linear.weight]
    return [own for own in (*weight, linear.bias, linear.tile_table) if isinstance(own, fx.Node)]


def _weight_form(linear: Linear) -> Hashable:
    if linear.quantization is None:
        return None
    weight, quantized_x = linear.quantization
    fields = (value(field).dtype if isinstance(field, fx.Node) else field for field in weight)
    return *fields, bool(quantized_x)


def _sibling_key(linear: Linear) -> Hashable:
    """All that the slices of one fused linear must have in common."""
    table_strides = str(value(linear.tile_table).stride()) if linear.tile_table else None
    return (
        input_key(linear.x),
        linear.bias is None,
        table_strides,
        linear.lora,
        _weight_form(linear),
    )
