"""Applies `hf_overrides` to a model's config."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...errors import ConfigError, quote

_ROPE = "rope_parameters"


def with_overrides(hf_config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """The config that a file with these changes would give. A dict is merged into the one there."""
    fields = _overridden(hf_config, overrides)
    try:
        changed = type(hf_config).from_dict(fields)
    except Exception as error:  # each config checks its fields in its own way
        raise ConfigError(
            f"hf_overrides does not fit the model: {error}", "hf_overrides"
        ) from error
    rope = getattr(changed.get_text_config(), _ROPE, None) or {}
    if rope.get("rope_type", "default") not in ("default", *ROPE_INIT_FUNCTIONS):
        message = f"hf_overrides gives an unknown rope_type: {quote(rope['rope_type'])}"
        raise ConfigError(message, "hf_overrides")
    changed.name_or_path = hf_config.name_or_path
    return changed


def _overridden(hf_config: PreTrainedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A config's fields, changed. A multimodal one hands on those that only its text model has."""
    fields = hf_config.to_dict()
    text_config = hf_config.get_text_config()
    nested = {n: part for n, part in vars(hf_config).items() if isinstance(part, PreTrainedConfig)}
    text_name = next((name for name, part in nested.items() if part is text_config), None)
    for_nested: dict[str, dict[str, Any]] = {}
    for given_name, given in overrides.items():
        name, value = _in_current_spelling(hf_config, given_name, given)
        if name in nested and isinstance(value, Mapping):
            for_nested.setdefault(name, {}).update(value)
        elif name in fields:
            fields[name] = _merged(fields[name], value)
        elif text_name:
            for_nested.setdefault(text_name, {})[name] = value
        else:
            message = f"hf_overrides names {quote(given_name)}, which the model's config lacks"
            raise ConfigError(message, "hf_overrides")
    return fields | {name: _overridden(nested[name], own) for name, own in for_nested.items()}


def _in_current_spelling(
    hf_config: PreTrainedConfig, name: str, value: object
) -> tuple[str, object]:
    """Model cards still give RoPE's fields as they were before transformers 5."""
    if name == "rope_theta":
        return _ROPE, {name: value}
    if name in ("rope_scaling", _ROPE) and isinstance(value, Mapping):
        return _ROPE, {"rope_type" if key == "type" else key: own for key, own in value.items()}
    return hf_config.attribute_map.get(name, name), value


def _merged(old: object, new: object) -> object:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new
