"""Checks one module's LoRA tensors against each other, the config and the model."""

from collections.abc import Mapping
from typing import NamedTuple

from .config import PeftConfig
from .deltas import LoRAPair
from .keys import MatchReport, SavedTensor


class AdaptedModule(NamedTuple):
    """What a pair must fit."""

    names: tuple[str, ...]
    """As the config's patterns see it."""
    out_features: int
    in_features: int
    num_experts: int | None = None
    """Set if one pair of tensors covers every expert."""
    may_have_bias: bool = True
    tied_rank: int | None = None
    """Set if it shares the tensors of another module. Its scale still follows its own rank."""


def read_pair(
    roles: Mapping[str, SavedTensor], module: AdaptedModule, config: PeftConfig, report: MatchReport
) -> LoRAPair | None:
    """The pair that these tensors make, or None if a fault has been reported."""
    rank = config.rank_of(module.names)
    shapes = _expected_shapes(module, module.tied_rank or rank, config)
    for role in sorted(shapes.keys() - roles.keys()):
        report.add_fault(f"modules that lack their {role}: save the adapter again", module.names[0])
    for role in sorted(roles.keys() - shapes.keys()):
        report.add_fault(f"{role} tensors that its config does not ask for", roles[role].key)
    fitting = [report.check_shape(roles[role], *shapes[role]) for role in shapes if role in roles]
    if shapes.keys() != roles.keys() or not all(fitting):
        return None
    tensors = {role: saved.tensor for role, saved in roles.items()}
    a = tensors["lora_A"]
    b = tensors["lora_B"]
    if module.num_experts:
        # PEFT orders A's ranks by expert first, and B's by rank first.
        a = a.unflatten(0, (module.num_experts, rank))
        b = b.unflatten(1, (rank, module.num_experts)).permute(2, 0, 1)
    magnitude = tensors.get("lora_magnitude_vector")
    scale = config.scale_of(module.names, rank)
    return LoRAPair(a, b, scale, magnitude, tensors.get("lora_B.bias"))


def _expected_shapes(
    module: AdaptedModule, rank: int, config: PeftConfig
) -> dict[str, tuple[int, ...]]:
    all_ranks = (module.num_experts or 1) * rank
    shapes: dict[str, tuple[int, ...]] = {
        "lora_A": (all_ranks, module.in_features),
        "lora_B": (module.out_features, all_ranks),
    }
    if config.use_dora and not module.num_experts:
        shapes["lora_magnitude_vector"] = (module.out_features,)
    if config.lora_bias and module.may_have_bias and not module.num_experts:
        shapes["lora_B.bias"] = (module.out_features,)
    return shapes
