"""The parts of a model that an adapter may change: what `model` tells `adapters`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .split import Split


class Site(NamedTuple):
    """A weight that has a column in the table of tiles."""

    name: str
    """The parameter's. The gate half and the up half of an experts' weight are two sites."""
    weight: Tensor
    """A linear's [N, K], the experts' [E, N, K], or a norm's [N]."""
    bias: Tensor | None = None
    first_row: int = 0
    """Where its N rows start among the parameter's."""
    transposed: bool = False
    """Whether checkpoints hold the parameter as [K, N]."""
    split: Split | None = None
    """How the ranks of tensor parallelism divide `weight`."""
    by_expert: Sequence[Tensor] = ()
    """If any, each expert's values, and `weight` gives only the shape."""

    def values(self, expert: int | None) -> Tensor:
        if expert is None:
            return self.weight
        return self.by_expert[expert] if self.by_expert else self.weight[expert]

    @property
    def bias_name(self) -> str:
        is_experts = self.weight.dim() == 3
        return f"{self.name}_bias" if is_experts else self.name.removesuffix("weight") + "bias"


@dataclass(frozen=True)
class Targets:
    sites: Sequence[Site]
    embedding: Site
    head: Site
    """One of `sites`, unless the engine takes no adapters and there are none."""
    attention_widths: tuple[int, int, int]
    """The outputs of q, k and v, in which a fused `qkv_proj` is divided."""
    parameters: Mapping[str, Mapping[str, Tensor]]
    """Each module's own parameters, in order."""
    rename: Callable[[str], str]
    """From a parameter's name in any release of transformers to its name in this one."""
    ranks: int = 1
    shares: Sequence[Site] = ()
    """With tensor parallelism, `sites` as one rank has them."""

    def parameter(self, name: str) -> Tensor | None:
        module, _, own = name.rpartition(".")
        return self.parameters.get(module, {}).get(own)

    @property
    def tied(self) -> bool:
        return self.embedding.weight.data_ptr() == self.head.weight.data_ptr()
