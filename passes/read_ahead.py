"""Lets a linear start on its weights and tables while the kernels ahead of it are still running.

    an op whose operands, but for x, are the graph's inputs  ->  the same, with reads_ahead=True

An op by itself cannot tell that no such kernel is still writing them.
"""

from torch import fx

from .nodes import calls, is_input
from .outcome import Outcome
from .targets import EXPERT_LINEAR, EXPERT_SWIGLU, FUSED_LINEAR, FUSED_SWIGLU, GATE_GEMM


def read_ahead(graph: fx.Graph) -> Outcome:
    """Mark each linear that needs to wait for nothing but x."""
    outcome = Outcome()
    for node in graph.nodes:
        if calls(node, FUSED_LINEAR, FUSED_SWIGLU, GATE_GEMM, EXPERT_LINEAR):
            operands: list[fx.Node] = []
            fx.map_arg(node.args[1:], operands.append)
            settled = _routes_taken_before(node)
            if all(is_input(operand) or operand in settled for operand in operands):
                node.update_kwarg("reads_ahead", True)
                outcome.rewrites += 1
            else:
                outcome.miss(node, None, "more than its input is computed in the graph")
    return outcome


def _routes_taken_before(node: fx.Node) -> list[fx.Node]:
    """The routes of the experts' op that gives this one's x, which has waited for them."""
    source = node.args[0]
    if not isinstance(source, fx.Node) or not calls(source, EXPERT_LINEAR, EXPERT_SWIGLU):
        return []
    _, _, _, order, offsets, *_ = source.args
    return [route for route in (order, offsets) if isinstance(route, fx.Node)]
