"""Runs the passes in order, as one Inductor custom pass."""

import hashlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from .. import ops
from ..errors import ConfigError
from .fuse_expand import fuse_expand
from .fuse_norm import fuse_norm
from .fuse_quantize import fuse_quantize
from .fuse_rotary import fuse_rotary
from .fuse_swiglu import fuse_swiglu
from .gate_gemm import gate_gemm
from .library_products import library_products
from .merge_linears import merge_linears
from .outcome import Outcome
from .read_ahead import read_ahead
from .router_top_k import router_top_k

PASSES: dict[str, Callable[[fx.Graph], Outcome]] = {
    "fuse_expand": fuse_expand,
    "gate_gemm": gate_gemm,
    "router_top_k": router_top_k,
    "merge_linears": merge_linears,
    "fuse_swiglu": fuse_swiglu,
    "fuse_rotary": fuse_rotary,
    "fuse_norm": fuse_norm,
    "fuse_quantize": fuse_quantize,
    "read_ahead": read_ahead,
}
"""Each rewrites a graph in place, and may rely on those before it."""
GPU_ONLY = ("fuse_rotary", "fuse_norm", "read_ahead")
"""On the CPU, Inductor's own kernels are faster than these passes' ops, and none overlap."""


def check_names(names: Collection[str]) -> None:
    """Refuse a name that no pass has."""
    if unknown := sorted(set(names) - PASSES.keys()):
        message = f"no pass is named {unknown[0]!r}; there are {', '.join(PASSES)}"
        raise ConfigError(message, "disabled_passes")


class Report(NamedTuple):
    """One pass over one graph, with the graph's source before and after if that is kept."""

    name: str
    outcome: Outcome | None
    """None if the pass is switched off."""
    before: str
    after: str


class Pipeline(CustomGraphPass):
    """Runs the enabled passes on each graph that Inductor hands it, and reports on each pass."""

    def __init__(self, disabled: Collection[str] = (), *, keeps_source: bool = False) -> None:
        check_names(disabled)
        self.enabled = [name for name in PASSES if name not in disabled]
        self.reports: list[Report] = []
        self.library_products: list[str] = []
        """The ops of the products that no pass has taken."""
        self._keeps_source = keeps_source

    @property
    def rewrites(self) -> dict[str, int]:
        """How many rewrites each pass has made, over all graphs so far."""
        return {
            name: sum(r.outcome.rewrites for r in self.reports if r.outcome and r.name == name)
            for name in PASSES
        }

    def __call__(self, graph: fx.Graph) -> None:
        for name, rewrite in PASSES.items():
            before = self._source(graph)
            outcome = rewrite(graph) if name in self.enabled else None
            self.reports.append(Report(name, outcome, before, self._source(graph)))
        graph.lint()
        self.library_products += library_products(graph)

    def uuid(self) -> str:
        """These passes' part of Inductor's cache key: which are enabled, and their source.

        It covers the ops' source too, since Inductor's key leaves out an op's schema and fake.
        """
        digest = hashlib.sha256(repr(self.enabled).encode())
        for folder in (Path(__file__).parent, Path(ops.__file__).parent):
            paths = sorted(folder.glob("*.py"))
            if not paths:
                raise FileNotFoundError(f"{folder} has no source files to hash for the cache key")
            for path in paths:
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def _source(self, graph: fx.Graph) -> str:
        return graph.python_code("self", verbose=True).src.lstrip() if self._keeps_source else ""
