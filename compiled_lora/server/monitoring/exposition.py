"""Writes Prometheus's text format.

An inference gateway scrapes twenty times a second, on the event loop that streams the answers.
prometheus_client's writer escapes every label again for each bucket, which is too slow for that,
and its parser is slower still.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from .counts import BUCKETS, Latencies

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_BOUNDS = [f',le="{bound}"}} ' for bound in (*BUCKETS, "+Inf")]
_HEADING = re.compile(rb"(# HELP .*\n# TYPE .*\n)")


class Exposition:
    """A page of metrics. Each name gets the prefix, and each series the label `model_name`."""

    def __init__(self, prefix: str, model_name: str) -> None:
        self._prefix = prefix
        self._model_name = model_name
        self._lines: list[str] = []

    def labels(self, **labels: object) -> str:
        """What stands between a series' braces."""
        pairs = {"model_name": self._model_name, **labels}.items()
        return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in pairs)

    def add(self, name: str, text: str, values: Mapping[str, float]) -> None:
        """Add a gauge, or a counter if the name ends with `_total`. Values go by `labels`."""
        name = self._begin(name, text, "counter" if name.endswith("_total") else "gauge")
        self._lines += (f"{name}{{{labels}}} {float(value)}\n" for labels, value in values.items())

    def add_histogram(self, name: str, text: str, values: Iterable[tuple[str, Latencies]]) -> None:
        name = self._begin(name, text, "histogram")
        for labels, latencies in values:
            start = f"{name}_bucket{{{labels}"
            totals = list(itertools.accumulate(latencies.by_bucket))
            self._lines += [f"{start}{le}{n}\n" for le, n in zip(_BOUNDS, totals, strict=True)]
            self._lines.append(f"{name}_count{{{labels}}} {totals[-1]}\n")
            self._lines.append(f"{name}_sum{{{labels}}} {latencies.seconds}\n")

    def encode(self) -> bytes:
        return "".join(self._lines).encode(errors="replace")

    def _begin(self, name: str, text: str, kind: Literal["counter", "gauge", "histogram"]) -> str:
        name = self._prefix + name
        self._lines.append(f"# HELP {name} {text}\n# TYPE {name} {kind}\n")
        return name


def with_replica(page: bytes, replica: str) -> bytes:
    """A page with the label `replica` on each series."""
    label = f'replica="{replica}"'.encode()
    page = re.sub(rb"(\n[\w:]+)\{", rb"\1{" + label + b",", page)
    return re.sub(rb"(\n[\w:]+) ", rb"\1{" + label + b"} ", page)


def merge_pages(pages: Iterable[bytes]) -> bytes:
    """One page, with each metric's series together under one heading, as the format demands."""
    merged: dict[bytes, list[bytes]] = {}
    for page in pages:
        _, *parts = _HEADING.split(page)
        for heading, series in zip(parts[::2], parts[1::2], strict=True):
            merged.setdefault(heading, [heading]).append(series)
    return b"".join(itertools.chain.from_iterable(merged.values()))
