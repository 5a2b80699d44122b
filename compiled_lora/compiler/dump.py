"""Writes what each stage of a compile saw, with an index that says where to start."""

import contextlib
import dis
import importlib.util
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType

from torch import fx

from ..passes import Report
from ..utils.imports import missing_extra
from ..utils.plural import counted
from . import internals
from .program import Call

logger = logging.getLogger(__name__)

_INTRODUCTION = """# Compile dump

Read in this order:

1. The fusions below: what each pass rewrote, and what it left alone and why.
2. `pieces/NAME/`: a piece as traced, before and after each pass, and as Inductor's kernels.
   Our own ops appear there as calls to `torch.ops.compiled_lora`.
3. `graphs/NAME.split.txt`: the order in which pieces and boundary ops run, with their arguments.
   `graphs/NAME.traced.py` is the graph before the split.
4. `bytecode/`: what Dynamo turned each traced function into, decompiled by depyf. `_call_layer`
   is a decoder layer, once for each distinct one, and `_call` is the code around the layers.

## Fusions
"""


class Dump:
    """A folder that a compile writes its stages to, as it goes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = [_INTRODUCTION]
        self._write("README.md", _INTRODUCTION)
        self._describe_code = _decompile
        if not importlib.util.find_spec("depyf"):
            logger.warning("bytecode is listed, not decompiled: %s", missing_extra("depyf", "dump"))
            self._describe_code = _disassemble

    def _write(self, name: str, text: str) -> None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    @contextlib.contextmanager
    def bytecode(self) -> Iterator[None]:
        """Record what Dynamo generates in the block."""
        codes: list[CodeType] = []
        with internals.watching_bytecode(codes.append):
            yield
        for index, code in enumerate(codes):
            self._write(f"bytecode/{index}{code.co_name}.py", self._describe_code(code))

    def graph(self, name: str, graph: fx.Graph, calls: Sequence[Call]) -> None:
        """Record a traced graph, and the calls that it was split into."""
        names = [f"# {n.name}: {n.meta['name']}\n" for n in graph.nodes if n.op == "placeholder"]
        self._write(f"graphs/{name}.traced.py", "".join(names) + _source(graph))
        lines = (
            f"{', '.join(c.results) or '_'} = {c.target}({', '.join(map(str, c.arguments))})\n"
            for c in calls
        )
        self._write(f"graphs/{name}.split.txt", "".join(lines))

    @contextlib.contextmanager
    def piece(self, graph: fx.Graph, call: Call, reports: list[Report]) -> Iterator[None]:
        """Record one piece's compile in the block, during which its passes append to `reports`."""
        name = call.target
        self._write(f"pieces/{name}/0-traced.py", _source(graph))
        with internals.watching_output_code(lambda c: self._write(f"pieces/{name}/kernels.py", c)):
            yield
        self._index.append(f"\n### {name}\n\n")
        for number, report in enumerate(reports, 1):
            self._write(f"pieces/{name}/{number}-{report.name}.before.py", report.before)
            self._write(f"pieces/{name}/{number}-{report.name}.after.py", report.after)
            self._index.append(_describe(report, dict(enumerate(call.arguments))))
        self._write("README.md", "".join(self._index))


def _describe(report: Report, arguments: Mapping[int, object]) -> str:
    if report.outcome is None:
        return f"- `{report.name}` is switched off, or is for GPUs only.\n"
    lines = [f"- `{report.name}` made {counted(report.outcome.rewrites, 'rewrite')}.\n"]
    for miss in report.outcome.misses:
        weight = arguments.get(-1 if miss.weight is None else miss.weight)
        subject = f"`{miss.node}`" + (f" (first used with `{weight}`)" if weight else "")
        lines.append(f"  - It left {subject} alone: {miss.reason}.\n")
    return "".join(lines)


def _source(graph: fx.Graph) -> str:
    return graph.python_code("self").src.lstrip()


def _decompile(code: CodeType) -> str:
    # Only depyf's decompiler: its `prepare_debug` patches torch, and breaks newer releases.
    import depyf

    try:
        source: str = depyf.decompile(code)
    except Exception as error:  # it lags behind new versions of Python
        return f"# depyf could not decompile this: {error!r}\n{_disassemble(code)}"
    return source


def _disassemble(code: CodeType) -> str:
    dis.dis(code, file=(listing := io.StringIO()))
    return f'"""\n{listing.getvalue()}"""\n'
