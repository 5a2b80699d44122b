"""Shards an adapter as its linears are sharded. Every rank's shard has the same layout.

Where a linear's outputs are divided, B is divided and A is whole. Where its inputs are, A is
divided and B is whole: each rank then has a partial delta, which the linear's all-reduce completes.
"""

import dataclasses
from collections.abc import Sequence

from ...model.shard import FirstRankOnly, Shard
from ...model.spec import Site
from ..peft.deltas import Deltas, Factor, SiteDelta


def shard_deltas(deltas: Deltas, sites: Sequence[Site], rank: int) -> Deltas:
    """One rank's part of an adapter."""
    own = {index: _shard_site(delta, sites[index], rank) for index, delta in deltas.sites.items()}
    return dataclasses.replace(deltas, sites=own)


def _shard_site(delta: SiteDelta, site: Site, rank: int) -> SiteDelta:
    shard = site.shard
    if shard is None:
        return delta
    if shard.divides_inputs:
        return SiteDelta(
            factors=[factor._replace(a=shard.cut(factor.a, rank)) for factor in delta.factors],
            gain=delta.gain,
            bias=None if delta.bias is None else FirstRankOnly().cut(delta.bias, rank),
        )
    of_vector = shard._replace(dim=-1)
    return SiteDelta(
        factors=[own for each in delta.factors for own in _shard_outputs(each, site, shard, rank)],
        gain=None if delta.gain is None else of_vector.cut(delta.gain, rank),
        bias=None if delta.bias is None else of_vector.cut(delta.bias, rank),
    )


def _shard_outputs(factor: Factor, site: Site, shard: Shard, rank: int) -> list[Factor]:
    """One factor for each part of a packed linear, even where the rank has none of its outputs."""
    outputs = range(site.out_features)[factor.outputs]
    own = shard.entries(rank)
    factors = []
    for part, origin in enumerate(range(0, site.out_features, shard.length)):
        start = origin + own.start
        stop = origin + own.stop
        first = min(max(outputs.start, start), stop)
        count = max(min(outputs.stop, stop) - first, 0)
        in_factor = max(first - outputs.start, 0)
        in_shard = part * shard.size + first - start
        b = factor.b[..., in_factor : in_factor + count, :]
        factors.append(factor._replace(b=b, outputs=slice(in_shard, in_shard + count)))
    return factors
