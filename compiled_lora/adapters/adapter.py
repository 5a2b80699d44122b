"""A loaded adapter as plain data: what the scheduler knows of it, and where it lies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Literal, NamedTuple, TypeAlias

from ..utils.arena import Region

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Task: TypeAlias = Literal["generate", "classify", "embed"]
"""What an adapter was trained for."""


class PackedTensor(NamedTuple):
    """Where a tensor lies in an adapter's buffer."""

    start: int
    shape: tuple[int, ...]
    is_token_ids: bool = False
    """If so it is int32, whatever the buffer's dtype."""


class AdapterLayout(NamedTuple):
    """Where the parts of an adapter lie in its buffer, in elements."""

    tile_table: "NDArray[np.int64]"
    """[tiles, sites, TileColumn]; -1 where a site has no such part."""
    vocabulary: Mapping[str, PackedTensor]
    """By the name of their field in `VocabularyDeltas`."""
    classifier_weight: PackedTensor | None = None
    classifier_bias: PackedTensor | None = None
    tower_lora: Mapping[str, tuple[PackedTensor | None, ...]] = {}
    """By module: the fields of its `ModuleLoRA`."""
    tower_replaced: Mapping[str, PackedTensor] = {}


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter, less its weights. Equal contents give one object, compared by identity."""

    content_hash: bytes
    """For one that came from tensors, it is unique, and says nothing of the weights' values."""
    size: int
    """Elements that it takes in the device pool, on each rank."""
    num_tiles: int
    """Rank tiles of its highest-ranked linear."""
    layout: AdapterLayout
    vocab_size: int | None = None
    """Set if it changes the embedding, or has head rows or a vocabulary size of its own."""
    invocation_tokens: tuple[int, ...] = ()
    """If any, it applies only from the last place where a prompt has these tokens."""
    exclusive_kind: Literal["DoRA", "activated LoRA"] | None = None
    """Its kind, if that kind cannot be mixed with others."""
    replaced: frozenset[str] = frozenset()
    """The model's parameters for which it has whole values of its own. A classifier counts."""
    adapted: frozenset[str] = frozenset()
    """Those to which it adds LoRA."""
    task: Task = "generate"
    labels: tuple[str, ...] = ()
    """The names of its classifier's labels, if its folder gives them."""

    @property
    def changes_tower(self) -> bool:
        return bool(self.layout.tower_lora or self.layout.tower_replaced)

    @property
    def num_labels(self) -> int:
        """0 unless it classifies."""
        weight = self.layout.classifier_weight
        return weight.shape[0] if weight else 0


class ScaledAdapter(NamedTuple):
    """One part of a mix."""

    adapter: Adapter
    scale: float


class Mix(tuple[ScaledAdapter, ...]):
    """The adapters of one request, with their scales.

    One that replaces weights comes first, as one that classifies always does.
    """

    __slots__ = ()

    @property
    def adapters(self) -> list[Adapter]:
        return [part.adapter for part in self]

    @property
    def num_tiles(self) -> int:
        return sum([part.adapter.num_tiles for part in self])

    @property
    def vocab_size(self) -> int | None:
        """None if the model's own holds."""
        return self[0].adapter.vocab_size if self else None

    @property
    def task(self) -> Task:
        """That of the adapters that do not generate, if there are any."""
        for adapter, _ in self:
            if adapter.task != "generate":
                return adapter.task
        return "generate"

    @property
    def invocation_tokens(self) -> tuple[int, ...]:
        return self[0].adapter.invocation_tokens if self else ()

    def for_tower(self) -> "Mix":
        """The part that an image's features depend on."""
        return Mix(part for part in self if part.adapter.changes_tower)

    def fingerprint(self) -> bytes:
        """Equal for two mixes that give the same numbers, whenever their adapters were loaded."""
        return b"".join(adapter.content_hash + scale.hex().encode() for adapter, scale in self)


BASE_MODEL: Final = Mix()


class Placement(NamedTuple):
    """An adapter, and where it starts in the device pool."""

    adapter: Adapter
    start: int

    @property
    def region(self) -> Region:
        return Region(self.start, self.adapter.size)


class Upload(NamedTuple):
    """An adapter's packed weights, to be copied to their place in the pool."""

    placement: Placement
    values: "Tensor"


@dataclass(frozen=True)
class PoolLimits:
    """What the device pool can hold, and what one step can use of it."""

    size: int = 0
    """In elements."""
    max_step_tiles: int = 0
    max_request_tiles: int = 0
    max_loras: int | None = None
    """Most distinct adapters in a step."""
