"""Matches an adapter's tensors for the vision tower and the connector."""

from collections.abc import Mapping

from torch import Tensor, nn

from ...model.targets import AdapterTargets
from ...model.tower_lora import ADAPTABLE_MODULES, ModuleLoRA, TowerDeltas, as_matrix
from .config import PeftConfig
from .deltas import dora_gain
from .keys import LoRALayer, MatchReport, SavedTensor, SortedTensors
from .pairs import AdaptedModule, read_pair
from .whole_parameters import changes_parameter


def match_tower(
    found: SortedTensors, config: PeftConfig, targets: AdapterTargets, report: MatchReport
) -> TowerDeltas:
    """What these tensors, under the multimodal model's names, do to the tower."""
    for saved in found.token_rows.values():
        report.add_unmatched(saved)
    replaced = {}
    for name, saved in found.copies(report).items():
        if changes_parameter(name, saved, targets, report):
            report.destinations[saved.key] = f"replaces {name}"
            replaced[name] = saved.tensor
    lora = {}
    for layer, roles in found.lora.items():
        if own := _read_lora(layer, roles, replaced, config, targets, report):
            lora[layer.module] = own
    return TowerDeltas(lora, replaced)


def _read_lora(
    layer: LoRALayer,
    roles: Mapping[str, SavedTensor],
    replaced: Mapping[str, Tensor],
    config: PeftConfig,
    targets: AdapterTargets,
    report: MatchReport,
) -> ModuleLoRA | None:
    assert targets.tower is not None
    module = targets.tower.modules.get(layer.module)
    example = next(iter(roles.values()))
    if layer.nesting or not isinstance(module, ADAPTABLE_MODULES):
        report.add_unmatched(example)
        return None
    name = f"{layer.module}.weight"
    out_features, in_features = as_matrix(module, targets.tower.tensors[name]).shape
    parameter_names = example.parameter_names(name)
    adapted = AdaptedModule(
        parameter_names if config.targets_parameter(parameter_names) else example.module_names,
        out_features,
        in_features,
        may_have_bias=not isinstance(module, nn.Embedding),
    )
    flat = {role: _without_kernel_axes(role, saved) for role, saved in roles.items()}
    if (pair := read_pair(flat, adapted, config, report)) is None:
        return None
    for saved in roles.values():
        report.destinations[saved.key] = f"LoRA on {name}, for images"
    gain = None
    if pair.magnitude is not None:
        weight = replaced[name] if name in replaced else targets.values(name)
        gain = dora_gain(as_matrix(module, weight), pair)
    bias = None if pair.bias is None else pair.bias.float() * pair.scale
    return ModuleLoRA(pair.a, pair.b.float() * pair.scale, gain, bias)


def _without_kernel_axes(role: str, saved: SavedTensor) -> SavedTensor:
    """A convolution's tensor, in the shape that a linear's has."""
    if saved.tensor.dim() <= 2:
        return saved
    return saved._replace(tensor=saved.tensor.flatten(0 if role == "lora_magnitude_vector" else 1))
