"""Connects a model's parameters to their tile tables, and its layers to their KV cache.

This is the only place that keeps our tensors on transformers' objects, and it has to. Dynamo traces
one layer for all that are alike only if each reaches its state by the same path from the layer.
Looking state up in a table by identity is traced anew for each layer, or is not guarded at all.

Every parameter is bound, whether adapters may change it or not. So one that has lost its binding is
an error, and never a silently dropped adapter.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..kv_cache.storage import LayerCache
from .formats import DenseWeight, WeightFormat
from .formats.quantized import QuantizedWeight
from .spec import ModelSpec, Site, SiteKind


@dataclass(frozen=True, eq=False)
class Binding:
    """What `ApplyLoRA` needs of one parameter. It names no layer, so that layers trace alike."""

    weight: WeightFormat | None = None
    """For a linear or for experts: the weight as our ops take it, [..., outputs, inputs]."""
    tile_tables: tuple[Tensor, ...] = ()
    """One for each of the parameter's sites, unless the engine takes no adapters."""
    broadcast_shape: tuple[int, ...] = ()
    """For a norm that adapters may replace: its site's."""
    rows_per_token: int = 1
    """For such a norm, too."""
    embeds_tokens: bool = False
    """For the embedding, if adapters may give rows their own."""
    is_side_table: bool = False
    """For any other embedding."""

    def tensors(self) -> dict[str, Tensor]:
        """What it brings into a step. Compiled code takes these as inputs."""
        tables = {f"tile_table{index}": table for index, table in enumerate(self.tile_tables)}
        return tables | (self.weight.tensors() if self.weight else {})


def binding_of(value: object) -> Binding | None:
    """A parameter's binding, or None for anything but a parameter."""
    # Not `isinstance`, which also holds for the fakes that Dynamo looks at under our mode.
    return value.binding if type(value) is nn.Parameter else None  # type: ignore[attr-defined]


def stand_in_for(weight: QuantizedWeight, dtype: torch.dtype) -> nn.Parameter:
    """A parameter with a quantised weight's shape, which takes no memory and is bound to it.

    It holds NaN, so that code which reads it past its binding cannot go unnoticed.
    """
    nan = torch.full((), torch.nan, dtype=dtype, device=weight.packed.codes.device)
    parameter = nn.Parameter(nan.expand(weight.shape), requires_grad=False)
    parameter.binding = Binding(weight)  # type: ignore[attr-defined]
    return parameter


def quantized_weight_of(value: object) -> QuantizedWeight | None:
    """The weight that a parameter stands in for, if any. The model need not be bound yet."""
    binding = getattr(value, "binding", None) if type(value) is nn.Parameter else None
    return binding.weight if binding and isinstance(binding.weight, QuantizedWeight) else None


def kv_cache_of(module: nn.Module) -> LayerCache:
    """The cache that an attention module or a mixer has been bound to."""
    return module.layer_cache  # type: ignore[return-value]


def bind_weights(
    model: nn.Module, spec: ModelSpec, tile_table: Tensor | None
) -> dict[str, Binding]:
    """Bind every parameter, and return the bindings by name. Column i of the table is site i's."""
    columns: dict[Tensor, list[int]] = {}
    for index, site in enumerate(spec.sites):
        columns.setdefault(model.get_parameter(site.name), []).append(index)
    embedding = model.get_parameter(spec.embedding.name)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    side_tables = tables - {embedding, *columns}

    def binding_for(parameter: nn.Parameter) -> Binding:
        own = columns.get(parameter, [])
        site = spec.sites[own[0]] if own else None
        is_gemm = site and site.kind is not SiteKind.NORM
        weight: WeightFormat | None = quantized_weight_of(parameter)
        if weight is None and site and is_gemm:
            weight = _laid_out_for_gemm(parameter, site)
        if parameter in side_tables:
            return Binding(is_side_table=True)
        if tile_table is None:
            return Binding(weight)
        return Binding(
            weight,
            tile_tables=tuple(tile_table[:, column] for column in own),
            broadcast_shape=site.broadcast_shape if site else (),
            rows_per_token=site.rows_per_token if site else 1,
            embeds_tokens=parameter is embedding,
        )

    bindings = {}
    for name, parameter in model.named_parameters():
        bindings[name] = parameter.binding = binding_for(parameter)  # type: ignore[attr-defined]
    return bindings


def bind_kv_cache(model: nn.Module, spec: ModelSpec, kv_cache: Mapping[str, LayerCache]) -> None:
    """Give each module that the spec names its layer's cache."""
    for name in spec.kv_cache:
        model.get_submodule(name).layer_cache = kv_cache[name]  # type: ignore[assignment]


def _laid_out_for_gemm(parameter: nn.Parameter, site: Site) -> WeightFormat:
    """A transposed parameter is moved in memory, once, and keeps its shape as a view."""
    if not site.is_transposed:
        return DenseWeight(parameter.data)
    rows = parameter.data.mT.contiguous()
    parameter.data = rows.mT
    return DenseWeight(rows)
