"""Finds the weights that adapters may change, and lays each out as our ops want it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ..targets import Site, Targets
from .experts import is_experts, weight_names
from .probe import Observation


def find_targets(model: Any, short: Observation, long: Observation, *, lora: bool) -> Targets:
    """From runs of two lengths, which show the axis along which each module's tokens lie."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    sites = [
        site
        for module, name in names.items()
        if module is not head
        for site in _sites_of(module, name, short, long)
        if site.weight.dim() == 1 or site.weight.dtype == model.dtype
    ]
    sites.append(Site(f"{names[head]}.weight", head.weight, head.bias))
    q, k, v = (heads.shape[1] * heads.shape[3] for heads in short.attention[0][1:4])
    return Targets(
        sites=sites if lora else [],
        embedding=Site(f"{names[embedding]}.weight", embedding.weight),
        head=sites[-1],
        attention_widths=(q, k, v),
        parameters={name: dict(m.named_parameters(recurse=False)) for m, name in names.items()},
        rename=_renamer(model),
    )


def _sites_of(module: Any, name: str, short: Observation, long: Observation) -> Iterator[Site]:
    weight: Any = module._parameters.get("weight")
    if is_experts(module):
        yield from _expert_sites(module, name)
    elif weight in long.linears:
        rows, transposed = long.linears[weight]
        weight = _store_as_rows(weight) if transposed else weight
        if rows == len(long.hidden):
            bias = module._parameters.get("bias")
            yield Site(f"{name}.weight", weight, bias, transposed=transposed)
    elif weight is not None and weight.dim() == 1 and module in long.inputs:
        before, after = short.inputs[module], long.inputs[module]
        shape = [1 if old == new else -1 for old, new in zip(before, after, strict=True)]
        if shape.count(-1) == 1 and after[shape.index(-1)] == len(long.hidden):
            for own, vector in module.named_parameters(recurse=False):
                if vector.shape == after[-1:]:
                    vector.row_shape = (*shape[:-1], len(vector))
                    yield Site(f"{name}.{own}", vector)


def _expert_sites(module: Any, name: str) -> Iterator[Site]:
    for own in weight_names(module):
        weight = getattr(module, own)
        weight = _store_as_rows(weight) if module.is_transposed else weight
        bias = getattr(module, f"{own}_bias") if module.has_bias else None
        # Adapters from before transformers 5 have a tensor for each half.
        slices = 2 if own == "gate_up_proj" and module.is_concatenated else 1
        rows = weight.shape[1] // slices
        for first in range(0, weight.shape[1], rows):
            part = slice(first, first + rows)
            part_bias = None if bias is None else bias[:, part]
            yield Site(f"{name}.{own}", weight[:, part], part_bias, first, module.is_transposed)


def _store_as_rows(weight: nn.Parameter) -> Tensor:
    """Keep a [K, N] parameter in memory as [N, K], the view that `weight.as_rows` gives."""
    rows = weight.data.mT.contiguous()
    weight.data, weight.as_rows = rows.mT, rows  # type: ignore[attr-defined]
    return rows


def _renamer(model: Any) -> Callable[[str], str]:
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]

    def rename(name: str) -> str:
        return functools.reduce(lambda key, rule: rule.rename_source_key(key)[0], rules, name)

    return rename
