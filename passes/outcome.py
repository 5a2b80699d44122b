"""What a pass did to a graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx


class Miss(NamedTuple):
    """A node that a pass looked at and left alone, and why."""

    node: str
    weight: int | None
    """Which of the graph's inputs is the linear's weight, if one is."""
    reason: str


@dataclass
class Outcome:
    """How many rewrites one pass made in one graph, and where it made none."""

    rewrites: int = 0
    misses: list[Miss] = field(default_factory=list)

    def miss(self, node: fx.Node, weight: fx.Node | None, reason: str) -> None:
        """Record why `node` was left alone. `weight` lets a report name its layer."""
        inputs = node.graph.find_nodes(op="placeholder")
        position = inputs.index(weight) if weight in inputs else None
        self.misses.append(Miss(node.name, position, reason))
