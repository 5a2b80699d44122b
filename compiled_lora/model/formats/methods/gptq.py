"""GPTQ's config, as AutoGPTQ, GPTQModel, optimum and AutoRound write it."""

import dataclasses
import re
from typing import Final

from ..schemes import Gptq, Scheme
from .base import Method, ModuleInfo, ModuleList
from .fields import Fields

CALIBRATION_FIELDS: Final = (
    *("act_group_aware", "batch_size", "block_name_to_quantize", "cache_block_outputs"),
    *("damp_auto_increment", "damp_percent", "dataset", "model_seqlen", "pad_token_id"),
    *("module_name_preceding_first_block", "static_groups", "tokenizer", "true_sequential"),
    *("meta", "model_file_base_name", "model_name_or_path", "provider", "autoround_version"),
    *("backend", "disable_exllama", "exllama_config", "max_input_length", "use_cuda_fp16"),
    *("use_exllama", "iters", "nsamples", "seqlen", "data_type", "mse", "method"),
)
"""These say how the values were found, or which of their writer's kernels to run."""

_FORMATS: Final = ("gptq", "gptq_v2")


class GptqMethod(Method):
    """GPTQ in 4 bits. Its `dynamic` rules change the scheme of some modules, or skip them."""

    names = ("gptq", "gptq_marlin", "moe_wna16")

    def __init__(self, fields: Fields) -> None:
        fields.refuse("is_marlin_format", "adapter")
        fields.choice("pack_dtype", ["int32"], "int32")
        layout = fields.choice("format", _FORMATS, "gptq")
        is_v2 = fields.choice("checkpoint_format", _FORMATS, layout) == "gptq_v2"
        self._scheme = _changed_by(fields, Gptq(128, is_symmetric=True, is_v2=is_v2))
        self._rules: list[tuple[re.Pattern[str], Gptq | None]] = []
        for key, changes in fields.children("dynamic").items():
            pattern = fields.pattern(key.removeprefix("+:").removeprefix("-:"))
            scheme = None if key.startswith("-:") else _changed_by(changes, self._scheme)
            self._rules.append((pattern, scheme))
        self._has_head = fields.get("lm_head", bool, False)
        self._only = _modules_in_block(fields)

    def scheme_for(self, module: ModuleInfo) -> Scheme | None:
        if module.is_head and not self._has_head:
            return None
        if not module.is_head and self._only is not None and module.name not in self._only:
            return None
        matching = (scheme for pattern, scheme in self._rules if pattern.match(module.name))
        return next(matching, self._scheme)

    def schemes(self) -> list[Scheme]:
        return [self._scheme, *(scheme for _, scheme in self._rules if scheme)]


def _changed_by(fields: Fields, scheme: Gptq) -> Gptq:
    fields.choice("bits", [4], 4)
    fields.skip(*CALIBRATION_FIELDS)
    return dataclasses.replace(
        scheme,
        group_size=fields.group_size(default=scheme.group_size),
        is_symmetric=fields.get("sym", bool, scheme.is_symmetric),
        has_activation_order=fields.get("desc_act", bool, scheme.has_activation_order),
    )


def _modules_in_block(fields: Fields) -> ModuleList | None:
    """The only ones that are quantised, which optimum lists stage by stage."""
    name = "modules_in_block_to_quantize"
    stages = fields.get(name, list, [])
    modules = [m for stage in stages for m in (stage if isinstance(stage, list) else [stage])]
    if not all(isinstance(module, str) for module in modules):
        raise fields.invalid(name, "lists of text")
    return ModuleList(modules, fields.pattern) if modules else None
