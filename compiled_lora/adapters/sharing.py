"""Cuts an adapter as its linears are cut. Every rank's share has the same layout.

Where a linear's outputs are split, B is split and A is whole. Where its inputs are, A is split and
B is whole: each rank then has a partial delta, which the linear's own sum completes.
"""

import dataclasses
from collections.abc import Sequence

from ..split import Addend, Split
from ..targets import Site
from .deltas import Change, Deltas, Factor


def share_of(deltas: Deltas, sites: Sequence[Site], rank: int) -> Deltas:
    changes = {index: _cut(change, sites[index], rank) for index, change in deltas.changes.items()}
    return dataclasses.replace(deltas, changes=changes)


def _cut(change: Change, site: Site, rank: int) -> Change:
    if (split := site.split) is None:
        return change
    gain, bias = change.gain, change.bias
    if split.dim == -1:
        factors = [factor._replace(a=split.cut(factor.a, rank)) for factor in change.factors]
        return Change(factors, gain, None if bias is None else Addend().cut(bias, rank))
    outputs = site.weight.shape[-2]
    factors = [own for each in change.factors for own in _cut_rows(each, split, outputs, rank)]
    along_last = split._replace(dim=-1)
    return Change(factors, *(None if v is None else along_last.cut(v, rank) for v in (gain, bias)))


def _cut_rows(factor: Factor, split: Split, outputs: int, rank: int) -> list[Factor]:
    """One for each part of a packed linear, even where the rank has none of the factor's rows."""
    rows, share, factors = range(outputs)[factor.rows], split.share(rank), []
    for part, origin in enumerate(range(0, outputs, split.length)):
        start, stop = origin + share.start, origin + share.stop
        first = min(max(rows.start, start), stop)
        count = max(min(rows.stop, stop) - first, 0)
        skipped, at = max(first - rows.start, 0), part * split.size + first - start
        b = factor.b[..., skipped : skipped + count, :]
        factors.append(factor._replace(b=b, rows=slice(at, at + count)))
    return factors
