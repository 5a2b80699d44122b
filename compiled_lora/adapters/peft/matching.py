"""Matches an adapter's tensors to the model. Every tensor is used, or objected to."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...model.spec import SiteKind
from ...model.targets import AdapterTargets
from ...ops.layout import MAX_RANK
from .classifier import take_classifier
from .config import PeftConfig
from .deltas import Deltas, Factor, LoRAPair, dora_gain
from .keys import MatchReport, SavedTensor, sort_tensors
from .naming import SiteIndex, SiteOutputs
from .pairs import AdaptedModule, read_pair
from .tower import match_tower
from .vocabulary import take_vocabulary
from .whole_parameters import changes_parameter


def match_tensors(
    tensors: Mapping[str, Tensor], config: PeftConfig, targets: AdapterTargets, report: MatchReport
) -> Deltas:
    """What these tensors do to the model. The result means nothing if `report` has faults."""
    names = targets.names.of_body() if config.task == "embed" else targets.names
    found, for_tower = sort_tensors(tensors, config, names, report)
    classifier = take_classifier(found, config, targets, report)
    # TRL's RewardTrainer saves a classifier whether or not the config names a task.
    task = config.task or ("classify" if classifier else "generate")
    deltas, head_pair = take_vocabulary(found, config, targets, report, task)
    if classifier:
        deltas.classifier = classifier
        deltas.replaced.add("the head")
    deltas.tower = match_tower(for_tower, config, targets, report)
    deltas.replaced.update(deltas.tower.replaced)
    deltas.adapted.update(f"{module}.weight" for module in deltas.tower.lora)

    matcher = _Matcher(config, targets, report, deltas, found.device)
    for name, saved in found.copies(report).items():
        matcher.add_whole_parameter(name, saved)
    for saved in found.token_rows.values():
        report.add_unmatched(saved)

    max_nesting: dict[str, int] = {}
    for module, nesting in found.lora:
        max_nesting[module] = max(nesting, max_nesting.get(module, 0))
    for layer, roles in found.lora.items():
        example = next(iter(roles.values()))
        parameter = matcher.sites.parameter_of(layer, example, max_nesting[layer.module], config)
        matcher.add_lora(parameter, roles)
    if head_pair:
        matcher.add_pair(head_pair, matcher.sites.find(targets.head.name))
    return deltas


class _Matcher:
    """Adds an adapter's tensors to its deltas, one module at a time. Whole weights go first."""

    def __init__(
        self,
        config: PeftConfig,
        targets: AdapterTargets,
        report: MatchReport,
        deltas: Deltas,
        device: torch.device,
    ) -> None:
        self.sites = SiteIndex(targets)
        self._config = config
        self._targets = targets
        self._report = report
        self._deltas = deltas
        self._device = device
        self._replaced_weights: dict[int, Tensor] = {}
        """By the site's index. DoRA's norms come from these, and not from the model's."""
        self._sites_of_parameter: dict[str, list[int]] = {}
        for index, site in enumerate(targets.sites):
            for name in filter(None, (site.name, site.bias_name)):
                self._sites_of_parameter.setdefault(name, []).append(index)

    def add_lora(self, parameter: str | None, roles: Mapping[str, SavedTensor]) -> None:
        """One wrapper's tensors, by their role."""
        example = next(iter(roles.values()))
        if parameter is None:
            kind = "nested tensors that its target_parameters do not explain"
            self._report.add_fault(kind, example.key)
            return
        parts = self.sites.find(parameter)
        if not parts:
            self._report.add_unmatched(example)
            return
        site = self._targets.sites[parts[0].site_index]
        covers_experts = site.kind is SiteKind.EXPERTS and parts[0].expert is None
        # PEFT's patterns see a parameter's name if it was targeted as one, else its module's.
        parameter_names = example.parameter_names(parameter)
        is_by_parameter = covers_experts or self._config.targets_parameter(parameter_names)
        module = AdaptedModule(
            names=parameter_names if is_by_parameter else example.module_names,
            out_features=sum(part.num_outputs for part in parts),
            in_features=site.in_features,
            num_experts=site.num_experts if covers_experts else None,
        )
        if pair := read_pair(roles, module, self._config, self._report):
            for saved in roles.values():
                self._report.destinations[saved.key] = f"LoRA on {site.name}"
            self.add_pair(pair, parts)

    def add_pair(self, whole: LoRAPair, parts: Sequence[SiteOutputs]) -> None:
        """A checked pair, whose outputs are these parts, end to end."""
        first_output = 0
        for part in parts:
            outputs = slice(first_output, first_output + part.num_outputs)
            pair = whole.select_outputs(outputs) if len(parts) > 1 else whole
            first_output += part.num_outputs
            self._deltas.adapted.add(self._targets.sites[part.site_index].name)
            factor = Factor(pair.a, pair.b, pair.scale, part.outputs, part.expert)
            self._deltas.at_site(part.site_index).factors.append(factor)
            if pair.bias is not None:
                self._bias(part.site_index)[_outputs(part)] += pair.bias.float() * pair.scale
            if pair.magnitude is not None:
                self._add_dora(pair, part)

    def add_whole_parameter(self, name: str, saved: SavedTensor) -> None:
        """A parameter from `modules_to_save` or `bias`."""
        if name not in self._targets.parameters:
            name = self._targets.rename(name)
        if not changes_parameter(name, saved, self._targets, self._report):
            return
        if name not in self._sites_of_parameter:
            self._report.add_unmatched(saved)
        else:
            self._report.destinations[saved.key] = f"replaces {name}"
            self._deltas.replaced.add(name)
            for index in self._sites_of_parameter[name]:
                self._replace(index, name, saved)

    def _add_dora(self, pair: LoRAPair, part: SiteOutputs) -> None:
        site = self._targets.sites[part.site_index]
        weight = self._replaced_weights.get(part.site_index)
        if weight is None:
            weight = self._targets.weight(site, part.expert)
        gain = dora_gain(weight[part.outputs], pair)
        delta = self._deltas.at_site(part.site_index)
        if delta.gain is None:
            delta.gain = torch.zeros(site.output_shape, dtype=torch.float32, device=self._device)
        delta.gain[_outputs(part)] = gain
        # DoRA leaves the bias unscaled.
        if (bias := self._targets.bias(site, self._device)) is not None:
            self._bias(part.site_index)[_outputs(part)] -= gain * bias[_outputs(part)]

    def _replace(self, index: int, name: str, saved: SavedTensor) -> None:
        site = self._targets.sites[index]
        if site.kind is SiteKind.NORM:
            self._deltas.at_site(index).gain = saved.tensor
        elif name == site.bias_name:
            bias = self._targets.bias(site, self._device)
            assert bias is not None
            self._bias(index).add_(saved.tensor[..., site.outputs].float() - bias)
        elif site.kind is SiteKind.LINEAR and min(site.out_features, site.in_features) <= MAX_RANK:
            weight = saved.tensor.T if site.is_transposed else saved.tensor
            self._replaced_weights[index] = weight
            difference = weight.float() - self._targets.weight(site).to(self._device, torch.float32)
            self._deltas.at_site(index).factors.append(_as_full_rank_factor(difference))
        else:
            kind = f"whole experts, or linears of a rank above {MAX_RANK}: merge it into the model"
            self._report.add_fault(kind, saved.key)

    def _bias(self, index: int) -> Tensor:
        """The adapter's bias at a site, to add to."""
        delta = self._deltas.at_site(index)
        if delta.bias is None:
            shape = self._targets.sites[index].output_shape
            delta.bias = torch.zeros(shape, dtype=torch.float32, device=self._device)
        return delta.bias


def _outputs(part: SiteOutputs) -> tuple[int | slice, ...]:
    """The index of these rows in a tensor of their site's `output_shape`."""
    return (part.outputs,) if part.expert is None else (part.expert, part.outputs)


def _as_full_rank_factor(difference: Tensor) -> Factor:
    out_features, in_features = difference.shape
    identity = torch.eye(min(out_features, in_features), device=difference.device)
    if out_features <= in_features:
        return Factor(a=difference, b=identity, scale=1.0)
    return Factor(a=identity, b=difference, scale=1.0)
