"""Checks one module's LoRA tensors against each other, the config and the model."""

from collections.abc import Mapping

from .deltas import Pair
from .keys import Entry, Ledger
from .settings import Settings


def read_pair(
    roles: Mapping[str, Entry],
    name: str,
    shape: tuple[int, int, int | None],
    settings: Settings,
    ledger: Ledger,
    *,
    may_have_bias: bool = True,
) -> Pair | None:
    """`shape` is the outputs, the inputs, and the experts if the tensors cover them all."""
    (outputs, inputs, experts), rank = shape, settings.rank_of(name)
    ranks = (experts or 1) * rank
    shapes: dict[str, tuple[int, ...]] = {"lora_A": (ranks, inputs), "lora_B": (outputs, ranks)}
    if settings.dora and not experts:
        shapes["lora_magnitude_vector"] = (outputs,)
    if settings.lora_bias and may_have_bias and not experts:
        shapes["lora_B.bias"] = (outputs,)
    for role in sorted(shapes.keys() - roles.keys()):
        ledger.fault(f"modules that lack their {role}: save the adapter again", name)
    for role in sorted(roles.keys() - shapes.keys()):
        ledger.fault(f"{role} tensors that its config does not ask for", roles[role].key)
    fitting = [ledger.fits(roles[role], *shapes[role]) for role in shapes if role in roles]
    if shapes.keys() != roles.keys() or not all(fitting):
        return None
    tensors = {role: entry.tensor for role, entry in roles.items()}
    a, b = tensors["lora_A"], tensors["lora_B"]
    if experts:
        # PEFT orders A's ranks by expert first, and B's by rank first.
        a, b = a.unflatten(0, (experts, rank)), b.unflatten(1, (rank, experts)).permute(2, 0, 1)
    magnitude, bias = tensors.get("lora_magnitude_vector"), tensors.get("lora_B.bias")
    return Pair(a, b, settings.scale_of(name), magnitude, bias)
