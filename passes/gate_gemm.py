"""A router's linear  ->  gate_gemm

If the model upcasts the logits before anything else reads them, the op gives float32 at once.
"""

import torch
from torch import fx

from .linears import GATE, erase_unused, is_upcast, match, value
from .matching import fresh_value
from .outcome import Outcome
from .routers import router_linears


def gate_gemm(graph: fx.Graph) -> Outcome:
    outcome = Outcome()
    for node in router_linears(graph):
        if (linear := match(node)) is None:
            outcome.miss(node, None, "it leads to the experts' routes, but is not a plain linear")
            continue
        result, x, weight, bias, tiles, lora = linear
        readers = _readers(result)
        upcasts = [reader for reader in readers if is_upcast(reader)]
        dtype = torch.float32 if upcasts == readers else value(result).dtype
        with graph.inserting_before(node):
            gate = graph.call_function(
                GATE, (x, weight, bias, dtype, [tiles] if tiles else [], *lora)
            )
        gate.meta["val"] = value(result)
        result.replace_all_uses_with(gate)
        erase_unused(graph, result)
        _retype(gate, dtype)
        outcome.rewrites += 1
    return outcome


def _is_reshape(node: fx.Node) -> bool:
    return node.target in (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [r for user in node.users for r in (_readers(user) if _is_reshape(user) else [user])]


def _retype(node: fx.Node, dtype: torch.dtype) -> None:
    node.meta["val"] = fresh_value(node, dtype)
    for user in filter(_is_reshape, node.users):
        _retype(user, dtype)
