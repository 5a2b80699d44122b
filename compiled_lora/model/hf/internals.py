"""The private or unlisted names of transformers that we call, each with its reason."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

_Model = TypeVar("_Model", bound=PreTrainedModel)
_Source = TypeVar("_Source")
_Other = TypeVar("_Other")


def from_config(kind: type[_Model], config: PreTrainedConfig, **options: object) -> _Model:
    """Build a class that no auto class knows, with a dtype and an attention implementation."""
    model: _Model = kind._from_config(config, **options)  # type: ignore[no-untyped-call]
    return model


@contextlib.contextmanager
def using_attention(config: PreTrainedConfig, implementation: str) -> Iterator[None]:
    """Switch a model's attention in the block. The public setter asks questions of the class."""
    before = config._attn_implementation
    config._attn_implementation = implementation
    try:
        yield
    finally:
        config._attn_implementation = before


def set_attention_implementation(config: PreTrainedConfig, implementation: str) -> None:
    """`using_attention`, for good."""
    config._attn_implementation = implementation


def set_experts_implementation(config: PreTrainedConfig, implementation: str) -> None:
    """Switch a model's experts for good. The public setter asks questions of the class."""
    config._experts_implementation = implementation


def uses_experts_interface(module: nn.Module) -> bool:
    """Whether a module is a mixture's experts. `use_experts_implementation` marks them only so."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """The experts' own activation, which knows how their gate and up outputs are ordered."""
    activated: Tensor = experts._apply_gate(gate_up)
    return activated


def apply_post_expert_norm(experts: Any, outputs: Tensor, expert_ids: Tensor) -> Tensor:
    """The norm that some experts put their outputs through, before they are weighed."""
    normed: Tensor = experts._apply_post_expert_norm(outputs, expert_ids)
    return normed


def with_children_replaced(model: _Model, replaced: Mapping[nn.Module, nn.Module]) -> _Model:
    """A shallow copy of a model with other children. Any copy would share torch's dict of them."""
    copied = copy.copy(model)
    copied._modules = {name: replaced.get(child, child) for name, child in model.named_children()}
    return copied


def dtype_override(model: PreTrainedModel, name: str) -> torch.dtype | None:
    """The wider dtype in which `from_pretrained` would keep this tensor, if any."""
    plan: dict[str, torch.dtype] = model._get_dtype_plan(cast(torch.dtype, model.config.dtype))
    return next((d for glob, d in plan.items() if re.search(glob.replace("*", ".*"), name)), None)


def is_kept_in_float32(model: PreTrainedModel, name: str) -> bool:
    """Whether `from_pretrained` would keep this tensor wider in either of the 16-bit dtypes."""
    return any(re.search(g.replace("*", ".*"), name) for g in model._get_dtype_plan(torch.float16))


def quantizer_converts(model: PreTrainedModel) -> Callable[[str], bool]:
    """Whether transformers' quantisers convert the linear of some name, if given no skip list."""
    skipped = [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ())]
    return lambda name: bool(should_convert_module(name, skipped))


def may_be_missing(model: PreTrainedModel, name: str) -> bool:
    """Whether the model expects checkpoints to lack this tensor, and makes it itself."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def may_be_unused(model: PreTrainedModel, key: str) -> bool:
    """Whether the model expects checkpoints to have this tensor, though it has no use for it."""
    patterns = [r"rotary_emb\.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ())]
    return any(re.search(pattern, key) for pattern in patterns)


def checkpoint_files(
    name: str, revision: str | None, cache_dir: str | None, config: PreTrainedConfig
) -> list[str]:
    """The weights' files that `from_pretrained` would read, downloaded if need be."""
    files, _ = modeling_utils._get_resolved_checkpoint_files(
        pretrained_model_name_or_path=name,
        variant=None,
        gguf_file=None,
        use_safetensors=None,
        user_agent=None,
        is_remote_code=True,  # which keeps it from asking the Hub to convert a pickle
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs={"revision": revision or "main", "cache_dir": cache_dir},
    )
    return files or []


def load_generation_config(
    name: str, revision: str | None, cache_dir: str | None
) -> GenerationConfig:
    """The one that `from_pretrained` would give the model: its own file's, or else its config's."""
    load = functools.partial(
        GenerationConfig.from_pretrained, name, revision=revision or "main", cache_dir=cache_dir
    )
    try:
        return load()
    except OSError:
        # Without the flag, a multimodal config's text model is not looked into.
        return load(config_file_name="config.json", _from_model_config=True)


def key_renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """From a parameter's name in any release of transformers to its name in this one."""
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]

    def rename(name: str) -> str:
        return functools.reduce(lambda key, rule: rule.rename_source_key(key)[0], rules, name)

    return rename


class Conversion(NamedTuple, Generic[_Source]):
    """Saved weights that transformers combines or cuts, to make one or more of the model's."""

    name: str
    """The model's, for the first result."""
    rule: WeightConverter
    sources: dict[str, list[_Source]]
    """For each of the rule's patterns, in the order of their keys."""

    @property
    def stacks_experts(self) -> bool:
        """Whether it only stacks each expert's linear, or its gate and its up linear."""
        steps = [(type(step), getattr(step, "dim", None)) for step in self.rule.operations]
        return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])

    @property
    def only_transposes(self) -> bool:
        return [type(step) for step in self.rule.operations] == [Transpose]

    def transposes(self, saved: torch.Size, model: PreTrainedModel) -> bool:
        """Whether a rule that only transposes does so to this shape. Some take either layout."""
        wanted = model.get_parameter(self.name)
        is_needed = saved == wanted.mT.shape != wanted.shape
        return is_needed or not cast(Transpose, self.rule.operations[0]).check_dims

    def by_pattern(self) -> list[list[_Source]]:
        return [self.sources.get(pattern, []) for pattern in self.rule.source_patterns]

    def with_sources(self, change: Callable[[_Source], _Other]) -> "Conversion[_Other]":
        changed = {pattern: list(map(change, own)) for pattern, own in self.sources.items()}
        return Conversion(self.name, self.rule, changed)

    def apply(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """The model's tensors by name. The sources must be tensors."""
        rule: Any = copy.deepcopy(self.rule)
        rule.collected_tensors.update(self.sources)
        made = rule.convert(self.name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


class RenamedTensors(NamedTuple, Generic[_Source]):
    """A checkpoint's weights, sorted as `from_pretrained` sorts them before it reads any."""

    keys: dict[str, str]
    """From the model's name to the key, for those that it takes as they were saved."""
    conversions: list[Conversion[_Source]]
    unused: dict[str, str]
    """From each other key to what the rules make of it."""


def rename_tensors(
    saved: Mapping[str, _Source], model: PreTrainedModel, key_mapping: dict[str, str] | None
) -> RenamedTensors[_Source]:
    """Apply transformers' rules for this model, whose own loader cannot stop short of reading."""
    rules = get_model_conversion_mapping(model, key_mapping)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    wanted = model.state_dict()
    keys, unused = {}, {}
    conversions: dict[str, Conversion[_Source]] = {}
    for key in sorted(saved, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, wanted
        )
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            unused[key] = name
        elif pattern is None:
            keys[name] = key
        else:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            conversion = conversions.setdefault(name, Conversion(name, rule, {}))
            conversion.sources.setdefault(pattern, []).append(saved[key])
    return RenamedTensors(keys, list(conversions.values()), unused)
