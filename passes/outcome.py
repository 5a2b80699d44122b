"""What a pass did to a graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx


class Miss(NamedTuple):
    node: str
    weight: int | None
    """Which of the graph's inputs is the linear's weight, if one is."""
    reason: str


@dataclass
class Outcome:
    rewrites: int = 0
    misses: list[Miss] = field(default_factory=list)

    def miss(self, node: fx.Node, weight: fx.Node | None, reason: str) -> None:
        inputs = node.graph.find_nodes(op="placeholder")
        self.misses.append(
            Miss(node.name, inputs.index(weight) if weight in inputs else None, reason)
        )
