"""Runs the passes in order, as one Inductor custom pass."""

import hashlib
from collections.abc import Callable, Collection
from pathlib import Path

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from .. import ops
from .fuse_expand import fuse_expand
from .merge_linears import merge_linears

PASSES: dict[str, Callable[[fx.Graph], int]] = {
    "fuse_expand": fuse_expand,
    "merge_linears": merge_linears,
}
"""Each rewrites a graph in place and returns how many rewrites it made."""


class Pipeline(CustomGraphPass):
    def __init__(self, disabled: Collection[str] = ()) -> None:
        if unknown := sorted(set(disabled) - PASSES.keys()):
            raise ValueError(f"no pass is named {unknown[0]!r}; there are {', '.join(PASSES)}")
        self.enabled = [name for name in PASSES if name not in disabled]
        self.rewrites = dict.fromkeys(PASSES, 0)

    def __call__(self, graph: fx.Graph) -> None:
        for name in self.enabled:
            self.rewrites[name] += PASSES[name](graph)
        graph.lint()

    def uuid(self) -> str:
        """Covers the ops' source too: Inductor's key leaves out an op's schema and fake."""
        digest = hashlib.sha256(repr(self.enabled).encode())
        for folder in (Path(__file__).parent, Path(ops.__file__).parent):
            for path in sorted(folder.glob("*.py")):
                digest.update(path.read_bytes())
        return digest.hexdigest()
