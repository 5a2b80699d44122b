"""Spells an adapter as PEFT needs it on the reference, since PEFT passes over any other name."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from ..adapters.loader import LoadedAdapter
from ..adapters.peft.config import PeftConfig, parse_config
from ..adapters.peft.files import AdapterConfigJson
from ..adapters.peft.keys import (
    CLASSIFIERS,
    FOR_TRAINING,
    NOT_SERVED,
    KeyKind,
    ParsedKey,
    parse_key,
    plain_key,
)
from ..model.names import ModuleNames

_FOR_TRAINING = ("megatron_config", "monteclora_config", "velora_config")
_SELECTING_MODULES = ("exclude_modules", "layers_pattern", "layers_to_transform")


def respell(
    loaded: LoadedAdapter, names: ModuleNames, base: nn.Module, *, has_tower: bool
) -> tuple[AdapterConfigJson, dict[str, Tensor]]:
    """The config and the tensors that act on `base`, under its names."""
    saved = loaded.source.read_tensors()
    if loaded.adapter.task == "embed":
        names = names.of_body()
    unused = (FOR_TRAINING, NOT_SERVED)
    used = [key for key in saved if loaded.destinations.get(key) not in unused]
    rename = names.in_whole_model if has_tower else names.in_text_model
    if not has_tower:
        used = [key for key in used if not names.in_tower(parse_key(key).target)]
    tensors = {_respelt(key, rename): saved[key].contiguous().clone() for key in used}
    given = loaded.source.read_config()
    config = {"peft_type": "LORA"} | {
        name: value
        for name, value in given.items()
        if value is not None and name not in _FOR_TRAINING
    }
    config["task_type"] = "CAUSAL_LM"  # which `base` is, whatever the adapter's task
    if loaded.adapter.task == "classify":
        config["modules_to_save"] = [*config.get("modules_to_save", ()), *CLASSIFIERS]
    keys = [parse_key(key) for key in used]
    adapted = {rename(key.module) for key in keys if key.kind is KeyKind.LORA}
    is_renamed = any(rename(key.module) != key.module for key in keys)
    if is_renamed and (parsed := parse_config(given, [])):
        config |= _renamed_fields(config, parsed, keys, names, rename, base)
        adapted -= {name.rpartition(".")[0] for name in config["target_parameters"] or ()}
    elif config.get("target_parameters") or not _names_paths(config.get("target_modules")):
        return config, tensors
    # PEFT converts a tensor for each expert by the short names in `target_modules`.
    if not any("experts." in name for name in adapted):
        config |= {"target_modules": sorted(adapted), **dict.fromkeys(_SELECTING_MODULES)}
    return config, tensors


def _respelt(key: str, rename: Callable[[str], str]) -> str:
    plain = plain_key(key)
    module = parse_key(key).module
    known = module if plain.startswith(module) else plain
    return f"base_model.model.{rename(known)}{plain.removeprefix(known)}"


def _names_paths(target_modules: str | Sequence[str] | None) -> bool:
    return isinstance(target_modules, str | None) or any("." in name for name in target_modules)


def _renamed_fields(
    config: AdapterConfigJson,
    parsed: PeftConfig,
    keys: Sequence[ParsedKey],
    names: ModuleNames,
    rename: Callable[[str], str],
    base: nn.Module,
) -> AdapterConfigJson:
    """The fields that name modules, listing in full what they named in the trainer's model."""
    seen = {rename(key.module): names.seen_by_peft(key.module) for key in keys}
    parameters = {}
    for parameter, _ in base.named_parameters(remove_duplicate=False):
        module, _, own = parameter.rpartition(".")
        spellings = [f"{name}.{own}" for name in seen.get(module, ())]
        if parsed.targets_parameter(spellings):
            parameters[parameter] = spellings
    copied = (names.seen_by_peft(key.module) for key in keys if key.is_copy)
    saved_modules = filter(None, map(parsed.saved_module, copied))
    fields: AdapterConfigJson = {
        "target_parameters": list(parameters) or None,
        "modules_to_save": sorted(set(map(rename, saved_modules))) or None,
    }
    for field in ("rank_pattern", "alpha_pattern"):
        fields[field] = _by_full_name(config.get(field, {}), {**seen, **parameters})
    if isinstance(parsed.trainable_token_indices, dict):
        indices = {m: parsed.trained_tokens_of(seen[m], is_embedding=False) for m in seen}
        fields["trainable_token_indices"] = {m: ids for m, ids in indices.items() if ids} or None
    return fields


def _by_full_name(
    numbers: Mapping[str, float], seen: Mapping[str, Sequence[str]]
) -> dict[str, float]:
    """What PEFT's own matching gives each module or parameter, under a pattern for it alone."""
    from peft.utils.other import get_pattern_key

    by_name = {}
    for name, spellings in seen.items():
        matched = {get_pattern_key(list(numbers), spelling) for spelling in spellings}
        if first := next((pattern for pattern in numbers if pattern in matched), None):
            by_name[f"^{name}"] = numbers[first]
    return by_name
