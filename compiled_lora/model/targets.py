"""The model as an adapter sees it: whole, whatever the ranks have made of it."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..errors import AsleepError
from .binding import quantized_weight_of
from .formats import DenseWeight, WeightFormat
from .hf.internals import key_renamer
from .loader import LoadedModel
from .names import ModuleNames
from .shard import Shard, ShardRule
from .spec import ModelSpec, Site


class AdapterTargets:
    """The sites that an adapter may change, and the base weights that it is set against."""

    def __init__(self, loaded: LoadedModel, spec: ModelSpec) -> None:
        model = loaded.model
        self.is_asleep = False
        """If so the weights' memory may be unmapped, and only their shapes can be read."""
        self.dtype = model.dtype
        self.device = model.device
        self.num_ranks = loaded.num_ranks
        self.qkv_widths = spec.qkv_widths
        self.rename = key_renamer(model)
        """From a parameter's name in any release of transformers to its name in this one."""

        self.rank_sites = spec.sites
        """As one rank has them."""
        self.sites = [_unsharded(site, loaded.shard_rules.get(site.name)) for site in spec.sites]
        self.embedding = spec.embedding
        self.head = self.sites[-1]
        self.vocab_size = self.head.out_features
        self.side_tables = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding)
            and module.num_embeddings == self.embedding.out_features
            and module is not model.get_input_embeddings()
        ]
        """Other modules that have a row for each token, such as Gemma's for each layer."""
        self.tower = tower = loaded.tower
        in_tower = [*tower.modules, *tower.tensors] if tower else []
        self.names = ModuleNames(model, self.head.name.removesuffix(".weight"), in_tower)

        own = {
            name: quantized_weight_of(parameter) or DenseWeight(parameter)
            for name, parameter in model.named_parameters(remove_duplicate=False)
        }
        of_tower = {name: DenseWeight(t.data) for name, t in tower.tensors.items()} if tower else {}
        self.parameters: Mapping[str, WeightFormat] = {**of_tower, **own, **loaded.unsharded}
        self.is_tied = self._addresses(self.embedding) == self._addresses(self.head)
        self._names_by_module: dict[str, list[str]] = {}
        for name in own:
            self._names_by_module.setdefault(name.rpartition(".")[0], []).append(name)

    def parameters_of(self, module: str) -> list[str]:
        """The full names of a module's own parameters, in order."""
        return self._names_by_module.get(module, [])

    def values(self, parameter: str, expert: int | None = None) -> Tensor:
        """Those of a parameter, or of one of its experts. Raises AsleepError."""
        if self.is_asleep:
            raise AsleepError(
                f"the engine is asleep, and this adapter must be set against {parameter}: "
                "load it after wake_up"
            )
        return self.parameters[parameter].dequantize(expert)

    def weight(self, site: Site, expert: int | None = None) -> Tensor:
        """The values of a site, or of one of its experts, as [..., outputs, inputs]."""
        values = self.values(site.name, expert)
        return (values.mT if site.is_transposed else values)[..., site.outputs, :]

    def bias(self, site: Site, device: torch.device) -> Tensor | None:
        """A site's bias, in float32."""
        if site.bias_name is None:
            return None
        return self.values(site.bias_name)[..., site.outputs].to(device, torch.float32)

    def _addresses(self, site: Site) -> list[int]:
        return [tensor.data_ptr() for tensor in self.parameters[site.name].tensors().values()]


def _unsharded(site: Site, rule: ShardRule | None) -> Site:
    """A rank's site as it was before it was divided."""
    if not isinstance(rule, Shard):
        return site
    shard = rule.transposed() if site.is_transposed else rule
    if shard.divides_inputs:
        return dataclasses.replace(site, in_features=shard.length, shard=shard)
    return dataclasses.replace(
        site,
        out_features=site.out_features // shard.size * shard.length,
        first_output=site.first_output // shard.size * shard.length,
        shard=shard,
    )
