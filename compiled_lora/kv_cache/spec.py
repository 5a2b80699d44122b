"""What each layer keeps for a request, as plain data: entries for each token, or a fixed state."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class StateSpec(NamedTuple):
    """One recurrent op's state, for one request."""

    shape: tuple[int, ...]
    dtype: str
    """torch's name for it."""


class KVScales(NamedTuple):
    """One attention layer's scales in an FP8 cache: what is stored is key / scale, and so on."""

    key: float
    value: float


@dataclass(frozen=True)
class LayerSpec:
    """The state of one layer. Its tensors and its cost follow from the two methods."""

    sliding_window: int = dataclasses.field(default=0, kw_only=True)
    """How many tokens a row sees, its own included; 0 for all."""
    is_two_way: bool = dataclasses.field(default=False, kw_only=True)
    """Whether an image's row sees that image's later rows too."""

    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that are kept in pages, by name, each with the shape of one token's entry."""
        return {}

    def request_states(self) -> tuple[StateSpec, ...]:
        """The tensors that are kept in state slots, in order."""
        return ()

    def to_dict(self) -> dict[str, object]:
        return {"kind": type(self).__name__, **dataclasses.asdict(self)}

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> "LayerSpec":
        fields = dict(saved)
        kinds = {kind.__name__: kind for kind in LayerSpec.__subclasses__()}
        return kinds[fields.pop("kind")].from_fields(fields)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields)


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    """The keys and values of an attention layer, full or with a sliding window."""

    num_kv_heads: int
    key_size: int
    value_size: int

    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "keys": (self.num_kv_heads, self.key_size),
            "values": (self.num_kv_heads, self.value_size),
        }


@dataclass(frozen=True)
class SharedAttentionSpec(LayerSpec):
    """An attention layer that reads an earlier one's keys and values, and keeps none."""

    owner: str
    """That layer's name."""


@dataclass(frozen=True)
class RecurrentSpec(LayerSpec):
    """A mixer's states: one for each recurrent op that it calls, in order."""

    states: tuple[StateSpec, ...]

    def request_states(self) -> tuple[StateSpec, ...]:
        return self.states

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(tuple(StateSpec(tuple(shape), dtype) for shape, dtype in fields["states"]))


@dataclass(frozen=True)
class HiddenStateSpec(LayerSpec):
    """One hidden state for each token, which a draft model reads when it catches up."""

    width: int
    """In the cache's elements. The state is never quantised, so in an FP8 cache it takes more."""

    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"hidden_states": (self.width,)}
