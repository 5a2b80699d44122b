"""A checkpoint's tensors under the model's names, mapped into memory and read only where used."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.utils.hub import cached_file

from ..config import EngineConfig

_WEIGHTS = "model.safetensors"


class ByExpert(NamedTuple):
    """An experts' parameter that was saved as one linear for each expert."""

    halves: list[list[Tensor]]
    """Its gate and its up half, or its only one."""

    def merge(self, cut: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([torch.stack([cut(t) for t in half]) for half in self.halves], 1)


def open_checkpoint(
    config: EngineConfig, model: Any, key_mapping: dict[str, str] | None
) -> dict[str, Tensor | ByExpert]:
    rules, wanted = get_model_conversion_mapping(model, key_mapping), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    tensors: dict[str, Tensor | ByExpert] = {}
    saved, prefix = _saved_tensors(config), model.base_model_prefix
    for key in sorted(saved, key=lambda key: [int(n) for n in re.findall(r"\d+", key)]):
        name, source = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, source = key, None
        if name in wanted and source is None:
            tensors[name] = saved[key]
        elif name in wanted and source:
            rule = next(rule for rule in converters if source in rule.source_patterns)
            if not _merges_experts(rule):
                raise ValueError(f"{key} must be converted whole: save the model again")
            experts = tensors.setdefault(name, ByExpert([[] for _ in rule.source_patterns]))
            assert isinstance(experts, ByExpert)
            experts.halves[rule.source_patterns.index(source)].append(saved[key])
    return tensors


def _merges_experts(rule: WeightConverter) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _saved_tensors(config: EngineConfig) -> Mapping[str, Tensor]:
    def find(name: str, **options: bool) -> str | None:
        return cached_file(config.model, name, revision=config.revision, **options)

    optional = {"_raise_exceptions_for_missing_entries": False}
    if find(_WEIGHTS, **optional):
        names = {_WEIGHTS}
    elif index := find(f"{_WEIGHTS}.index.json", **optional):
        names = set(json.loads(Path(index).read_text())["weight_map"].values())
    else:
        raise ValueError("tensor parallelism reads only safetensors files, and it has none")
    return {key: t for name in sorted(names) for key, t in load_file(str(find(name))).items()}
