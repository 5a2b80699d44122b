"""What each layer keeps for a token, as plain data. Layers with equal specs form a group.

A new kind of per-token state is a subclass of `LayerSpec`: its tensors and its cost follow from it.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class LayerSpec(ABC):
    """The state that one layer keeps for each token of a request."""

    @abstractmethod
    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        """The layer's tensors by name, each with the shape of one token's entry."""

    def to_dict(self) -> dict[str, object]:
        return {"kind": type(self).__name__, **dataclasses.asdict(self)}

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "LayerSpec":
        fields = dict(saved)
        kinds = {kind.__name__: kind for kind in LayerSpec.__subclasses__()}
        return kinds[fields.pop("kind")](**fields)


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    """The keys and values of an attention layer, full or with a sliding window."""

    num_kv_heads: int
    head_size: int
    sliding_window: int = 0
    """How many tokens a row sees, its own included; 0 for all."""

    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("keys", "values"), (self.num_kv_heads, self.head_size))


@dataclass(frozen=True)
class HiddenStateSpec(LayerSpec):
    """One hidden state for each token, which a draft model reads when it catches up."""

    hidden_size: int

    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"hidden_states": (self.hidden_size,)}


class LayerGroup(NamedTuple):
    """Layers that keep the same kind and amount of state."""

    spec: LayerSpec
    layer_names: tuple[str, ...]

    @property
    def elements_per_token(self) -> int:
        return len(self.layer_names) * sum(map(math.prod, self.spec.token_shapes().values()))


def group_layers(specs: Mapping[str, LayerSpec]) -> list[LayerGroup]:
    """Gather the layers with equal specs, in the order of each group's first layer."""
    names: dict[LayerSpec, list[str]] = {}
    for name, spec in specs.items():
        names.setdefault(spec, []).append(name)
    return [LayerGroup(spec, tuple(members)) for spec, members in names.items()]
