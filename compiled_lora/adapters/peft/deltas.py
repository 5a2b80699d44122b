"""Every kind of adapter, reduced to a few kinds of data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...model.tower_lora import TowerDeltas
from ..adapter import Task

_ELEMENTS_AT_ONCE = 2**23
"""How much of a weight to work on. The KV cache leaves the device little room."""


class LoRAPair(NamedTuple):
    """One module's LoRA, as PEFT has it: scale * b a is added to its weight."""

    a: Tensor
    b: Tensor
    scale: float
    magnitude: Tensor | None = None
    """DoRA's."""
    bias: Tensor | None = None

    def select_outputs(self, index: slice | Tensor) -> "LoRAPair":
        """The part that makes these outputs."""
        return self._replace(
            b=self.b[..., index, :],
            magnitude=None if self.magnitude is None else self.magnitude[index],
            bias=None if self.bias is None else self.bias[index],
        )


class Factor(NamedTuple):
    """scale * b a, for some outputs of a site. With a leading axis, a and b cover every expert."""

    a: Tensor
    b: Tensor
    scale: float
    outputs: slice = slice(None)
    expert: int | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass
class SiteDelta:
    """What an adapter does at one site: y += the factors' products, then y += gain * y + bias.

    At a norm's site, `gain` is the parameter that takes the model's place.
    """

    factors: list[Factor] = field(default_factory=list)
    gain: Tensor | None = None
    bias: Tensor | None = None


@dataclass
class VocabularyDeltas:
    """What an adapter does to the embedding and the head, outside the compiled graphs."""

    embedding_ids: Tensor | None = None
    """The tokens, rising, that have `embedding_rows` in place of the model's."""
    embedding_rows: Tensor | None = None
    embedding_a: Tensor | None = None
    """[tokens, rank]."""
    embedding_b: Tensor | None = None
    """[hidden, rank], with the scale in it."""
    embedding_gain: Tensor | None = None
    head_ids: Tensor | None = None
    """The tokens, rising, that have `head_rows` and `head_bias`, with any LoRA merged in."""
    head_rows: Tensor | None = None
    head_bias: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """The fields that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}


class Classifier(NamedTuple):
    """The linear that turns a prompt's last hidden state into a logit for each label."""

    weight: Tensor
    """[labels, hidden]."""
    bias: Tensor | None


@dataclass
class Deltas:
    """All that one adapter changes in one model."""

    vocab_size: int
    sites: dict[int, SiteDelta] = field(default_factory=dict)
    """By the site's index."""
    vocabulary: VocabularyDeltas = field(default_factory=VocabularyDeltas)
    replaced: set[str] = field(default_factory=set)
    """Parameters for which the adapter has whole values of its own."""
    adapted: set[str] = field(default_factory=set)
    """Parameters to which it adds LoRA."""
    task: Task = "generate"
    classifier: Classifier | None = None
    tower: TowerDeltas = field(default_factory=TowerDeltas)

    def at_site(self, index: int) -> SiteDelta:
        return self.sites.setdefault(index, SiteDelta())


def dora_gain(weight: Tensor, pair: LoRAPair) -> Tensor:
    """magnitude / |weight + scale b a| - 1, for each row. Worked out on the weight's device."""
    assert pair.magnitude is not None
    a = pair.a.to(weight.device, torch.float32) * pair.scale
    num_rows = _rows_at_once(weight)
    norms = [
        torch.addmm(rows.float(), b.to(a), a).norm(dim=1)
        for rows, b in zip(weight.split(num_rows), pair.b.split(num_rows), strict=True)
    ]
    norm = torch.cat(norms).to(pair.magnitude.device)
    return torch.where(norm == 0, 0, pair.magnitude.float() / norm - 1)


def merged(
    weight: Tensor, bias: Tensor | None, pair: LoRAPair | None
) -> tuple[Tensor, Tensor | None]:
    """A linear's weight and bias with its LoRA in them, for one that takes a GEMM of its own."""
    if pair is None:
        return weight, bias
    rows = torch.addmm(weight.float(), pair.b.float(), pair.a.float(), alpha=pair.scale)
    if pair.magnitude is not None:
        rows *= 1 + dora_gain(weight, pair)[:, None]
    if pair.bias is not None:
        bias = pair.bias.float() * pair.scale + (0 if bias is None else bias)
    return rows, bias


def differing_rows(saved: Tensor, base: Tensor) -> Tensor:
    """The rows of `saved` that `base` lacks, or that differ from its own once in its dtype."""
    saved, base = (tensor.reshape(len(tensor), -1) for tensor in torch.atleast_1d(saved, base))
    num_common = min(len(saved), len(base))
    num_rows = _rows_at_once(base)
    parts = zip(saved[:num_common].split(num_rows), base[:num_common].split(num_rows), strict=True)
    differs = torch.cat([(ours.to(theirs) != theirs).any(dim=1) for ours, theirs in parts])
    added = torch.arange(num_common, len(saved), device=saved.device)
    return torch.cat([differs.to(saved.device).nonzero().flatten(), added])


def _rows_at_once(weight: Tensor) -> int:
    return max(_ELEMENTS_AT_ONCE // weight.shape[1], 1)
