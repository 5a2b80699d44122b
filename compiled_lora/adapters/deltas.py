"""Every kind of adapter, reduced to a few kinds of data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 2**23
"""Elements of a weight to work on at once, since the KV cache leaves the device little room."""


class Pair(NamedTuple):
    """One module's LoRA: scale * b a is added to its weight."""

    a: Tensor
    b: Tensor
    scale: float
    magnitude: Tensor | None = None
    bias: Tensor | None = None

    def rows(self, index: slice | Tensor) -> "Pair":
        """The part that makes these outputs."""
        magnitude, bias = (None if v is None else v[index] for v in (self.magnitude, self.bias))
        return Pair(self.a, self.b[..., index, :], self.scale, magnitude, bias)


class Factor(NamedTuple):
    """scale * b a, for some rows of a site. With a leading axis, a and b cover every expert."""

    a: Tensor
    b: Tensor
    scale: float
    rows: slice = slice(None)
    expert: int | None = None


@dataclass
class Change:
    """To one site: y += the factors' products, and then y += gain * y + bias.

    At a norm's site, `gain` is the parameter that takes its place.
    """

    factors: list[Factor] = field(default_factory=list)
    gain: Tensor | None = None
    bias: Tensor | None = None


@dataclass
class Deltas:
    vocab_size: int
    changes: dict[int, Change] = field(default_factory=dict)
    """By the site's index."""
    blocks: dict[str, Tensor] = field(default_factory=dict)
    """What `runtime.vocabulary` applies to the embedding and the head, outside the graphs."""
    replaced: set[str] = field(default_factory=set)
    """Parameters for which the adapter has whole values of its own."""
    adapted: set[str] = field(default_factory=set)
    """Parameters to which it adds LoRA."""

    def change(self, site: int) -> Change:
        return self.changes.setdefault(site, Change())


def dora_gain(weight: Tensor, pair: Pair) -> Tensor:
    """magnitude / |weight + scale b a| - 1, for each row. Worked out on the weight's device."""
    assert pair.magnitude is not None
    a, size = pair.a.to(weight.device, torch.float32) * pair.scale, _rows_in_chunk(weight)
    norms = [
        torch.addmm(rows.float(), b.to(a), a).norm(dim=1)
        for rows, b in zip(weight.split(size), pair.b.split(size), strict=True)
    ]
    norm = torch.cat(norms).cpu()
    return torch.where(norm == 0, 0, pair.magnitude.float() / norm - 1)


def differing_rows(saved: Tensor, base: Tensor) -> Tensor:
    """The rows that `base` lacks, or that differ from its own once in its dtype."""
    saved, base = (t.reshape(len(t), -1) for t in torch.atleast_1d(saved, base))
    common, size = min(len(saved), len(base)), _rows_in_chunk(base)
    chunks = zip(saved[:common].split(size), base[:common].split(size), strict=True)
    differs = torch.cat([(ours.to(theirs) != theirs).any(dim=1) for ours, theirs in chunks]).cpu()
    return torch.cat([differs.nonzero()[:, 0], torch.arange(common, len(saved))])


def _rows_in_chunk(weight: Tensor) -> int:
    return max(_CHUNK // weight.shape[1], 1)
