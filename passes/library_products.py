"""Finds the products that the passes have left to a vendor's library.

A library picks its kernel by the number of rows, so no such graph is batch-invariant.
"""

from torch import fx

from .nodes import aten, value

_MATRIX_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_OTHER_PRODUCTS = ("convolution", "_scaled_", "_grouped_mm", "_int_mm")
"""How their names start."""


def library_products(graph: fx.Graph) -> list[str]:
    """The names of their ops."""
    return [str(node.target) for node in graph.nodes if _is_product(node)]


def _is_product(node: fx.Node) -> bool:
    if node.target in _MATRIX_PRODUCTS:
        right = node.args[-1]
        assert isinstance(right, fx.Node)
        return str(value(right).shape[-2]) != "1"  # an outer product, such as RoPE's, sums nothing
    return str(node.target).startswith(tuple(f"aten.{name}" for name in _OTHER_PRODUCTS))
