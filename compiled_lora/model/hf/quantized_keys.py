"""Groups a quantised checkpoint's tensors by their keys, before any has the model's name.

The tensors of one weight come together under the key that it would have in floating point. So
transformers' rules for renaming need to know nothing of quantisation.
"""

import re
from collections.abc import Collection, Mapping
from typing import Final, NamedTuple, TypeAlias

from torch import Tensor

from ..formats.schemes import SavedTensors

Source: TypeAlias = Tensor | SavedTensors
"""One of a checkpoint's weights: as it is, or quantised."""

_FUSED_EXPERTS: Final = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)(?:[._](.+))?")
_MODULE: Final = re.compile(r"(.*?)\.(weight\..+|[^.]+)")
_FUSED_SPELLINGS: Final = {"scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_BITSANDBYTES_PART: Final = re.compile(r"(nested_)?(absmax|quant_map)|quant_state\..*")

PACKED_PARTS: Final = ("qweight", "weight_packed", "blocks")
_MARKS: Final = frozenset({*PACKED_PARTS, "weight_scale", "weight_scale_inv", "weight.absmax"})
_ACTIVATION_PARTS: Final = frozenset(
    {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"}
    | {"q_scale", "q_zero_point", "prob_scale"}
)
KV_CACHE_KEY: Final = re.compile(
    r"(?P<attention>.*?)\.(?:(?:attn|[kv]_proj)\.)?"
    r"(?P<part>(?:k|v|kv)_(?:scale|zero_point|bias|global_scale)|[kv]_proj\.output_scale)"
)


class GroupedTensors(NamedTuple):
    """A quantised checkpoint's tensors, by what they are for."""

    sources: dict[str, Source]
    kv_cache: dict[str, Tensor]
    activation_scales: list[str]


def group_tensors(saved: Mapping[str, Tensor], own_parts: Collection[str]) -> GroupedTensors:
    """`own_parts` are the last components of the model's own tensors, which are left alone."""
    found = GroupedTensors({}, {}, [])
    keys_by_module: dict[str, dict[str, str]] = {}
    for key, tensor in saved.items():
        module, part = split_key(key)
        is_own = part != "weight" and key.rpartition(".")[2] in own_parts
        if is_own or part == "bias":
            found.sources[key] = tensor
        elif part in _ACTIVATION_PARTS:
            found.activation_scales.append(key)
        elif KV_CACHE_KEY.fullmatch(key):
            found.kv_cache[key] = tensor
        else:
            keys_by_module.setdefault(module, {})[part] = key
    for module, keys in keys_by_module.items():
        tensors = {part: saved[key] for part, key in keys.items()}
        if _MARKS.isdisjoint(keys) and not ("weight" in keys and holds_codes(tensors["weight"])):
            found.sources.update((key, saved[key]) for key in keys.values())
        else:
            weight = module if _FUSED_EXPERTS.fullmatch(module) else f"{module}.weight"
            found.sources[weight] = SavedTensors(module, tensors, keys)
    return found


def split_key(key: str) -> tuple[str, str]:
    """Whose tensor it is, and which part. Fused experts' parts are named as a linear's are."""
    if fused := _FUSED_EXPERTS.fullmatch(key):
        part = fused[2] or "weight"
        if _BITSANDBYTES_PART.fullmatch(part):
            part = f"weight.{part}"
        return fused[1], _FUSED_SPELLINGS.get(part, part)
    found = _MODULE.fullmatch(key)
    return (found[1], found[2]) if found else ("", key)


def holds_codes(tensor: Tensor) -> bool:
    """Whether a weight's dtype is one that means nothing without scales."""
    return tensor.dim() > 1 and (tensor.itemsize == 1 or not tensor.is_floating_point())
