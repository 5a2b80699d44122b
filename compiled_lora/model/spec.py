"""What the engine knows of a model, as plain data.

`hf.probe` makes a spec by running the model. The compile cache keeps it, so a warm start does not.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self

from ..kv_cache.spec import LayerSpec
from .shard import Shard


class SiteKind(StrEnum):
    """How the model uses a site's weight."""

    LINEAR = "linear"
    EXPERTS = "experts"
    NORM = "norm"
    EMBEDDING = "embedding"


@dataclass(frozen=True)
class Site:
    """A weight that adapters may change. All but the embedding have a column in the tile table."""

    name: str
    """The parameter's. The gate half and the up half of an experts' weight are two sites."""
    kind: SiteKind
    out_features: int
    """For the embedding, its tokens."""
    in_features: int = 0
    num_experts: int = 1
    first_output: int = 0
    """Where its outputs start among the parameter's."""
    bias_name: str | None = None
    is_transposed: bool = False
    """Whether the model has the parameter as [..., inputs, outputs]."""
    broadcast_shape: tuple[int, ...] = ()
    """For a norm: the shape that lines one weight for each token (-1) up with its input."""
    rows_per_token: int = 1
    """For a norm: more than one if that axis counts each token's heads too."""
    shard: Shard | None = None
    """How the ranks divide it, as [..., outputs, inputs]. Set only on a whole model's sites."""

    @property
    def outputs(self) -> slice:
        return slice(self.first_output, self.first_output + self.out_features)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """That of its bias."""
        is_experts = self.kind is SiteKind.EXPERTS
        return (self.num_experts, self.out_features) if is_experts else (self.out_features,)


class Routing(NamedTuple):
    """One kind of mixture of experts."""

    num_experts: int
    top_k: int


class ImageSpec(NamedTuple):
    """How a text model takes an image, besides its features in the place of embeddings."""

    num_deep_layers: int
    """The first layers, each of which has further features added to its output."""
    has_three_axes: bool
    """Whether RoPE has positions for time, height and width."""


@dataclass(frozen=True)
class ModelSpec:
    """A model's structure. With tensor parallelism, it is that of one rank's shard."""

    vocab_size: int
    num_layers: int
    max_positions: int | None
    kv_cache: Mapping[str, LayerSpec]
    """By the name of the module that keeps the state."""
    sites: tuple[Site, ...]
    """The head is the last."""
    embedding: Site
    qkv_widths: tuple[int, ...]
    """The outputs of q, k and v, in which a fused `qkv_proj` is divided."""
    routings: tuple[Routing, ...]
    images: ImageSpec | None = None

    @property
    def head(self) -> Site:
        return self.sites[-1]

    @property
    def hidden_size(self) -> int:
        """Of the hidden states that the head takes."""
        return self.head.in_features

    @property
    def has_two_way_layers(self) -> bool:
        return any(layer.is_two_way for layer in self.kv_cache.values())

    def to_json(self) -> str:
        kv_cache = {name: spec.to_dict() for name, spec in self.kv_cache.items()}
        return json.dumps(dataclasses.asdict(self) | {"kv_cache": kv_cache})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        saved = json.loads(text)
        rebuilt = {
            "kv_cache": {name: LayerSpec.from_dict(s) for name, s in saved["kv_cache"].items()},
            "sites": tuple(map(_site_from_dict, saved["sites"])),
            "embedding": _site_from_dict(saved["embedding"]),
            "qkv_widths": tuple(saved["qkv_widths"]),
            "routings": tuple(Routing(*routing) for routing in saved["routings"]),
            "images": saved["images"] and ImageSpec(*saved["images"]),
        }
        return cls(**saved | rebuilt)


def _site_from_dict(saved: dict[str, Any]) -> Site:
    rebuilt: dict[str, Any] = {
        "kind": SiteKind(saved["kind"]),
        "broadcast_shape": tuple(saved["broadcast_shape"]),
    }
    return Site(**saved | rebuilt)
