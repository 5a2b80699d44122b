"""The config of compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterable
from typing import Final

import torch

from ..schemes import Fp8, Mxfp4, Nvfp4, PackedInt4, Scheme
from .base import Method, ModuleInfo
from .fields import Fields

_FORMATS: Final = (
    *("float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
_ORDERS_WITH_INDEX: Final = (True, "group", "dynamic")
_ORDERS_WITHOUT_INDEX: Final = (False, "weight", "static")
_INCIDENTAL: Final = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
"""The tensors show their own dtypes."""


class CompressedTensorsMethod(Method):
    """Each config group gives a scheme to its targets, unless they are ignored."""

    names = ("compressed-tensors", "compressed_tensors")
    is_exhaustive = True

    def __init__(self, fields: Fields, scale_dtype: torch.dtype) -> None:
        fields.refuse("transform_config", "moe_sparsity_config")
        fields.skip("quantization_status", "global_compression_ratio", "version")
        if sparsity := fields.child("sparsity_config"):
            # Pruned weights that are stored with their zeros need nothing of us.
            sparsity.choice("format", ["dense"], "dense")
            sparsity.skip(*sparsity)
        self._read_kv_cache_scheme(fields)
        self._schemes: dict[str, Scheme | None] = {}
        for group in fields.children("config_groups").values():
            scheme = _scheme_of(group, scale_dtype)
            self._schemes |= dict.fromkeys(group.texts("targets"), scheme)
        fields.choice("format", _FORMATS if self.schemes() else (*_FORMATS, "dense"), _FORMATS[0])
        self._targets = _Targets(self._schemes, fields)
        self._ignored = _Targets(fields.texts("ignore"), fields)

    def scheme_for(self, module: ModuleInfo) -> Scheme | None:
        target = None if self._ignored.best_match(module) else self._targets.best_match(module)
        return self._schemes[target] if target else None

    def schemes(self) -> list[Scheme]:
        return [scheme for scheme in self._schemes.values() if scheme]


class _Targets:
    """Names of modules, regular expressions after `re:`, and names of classes."""

    def __init__(self, targets: Iterable[str], fields: Fields) -> None:
        self._plain = set(targets)
        self._patterns = {
            target: fields.pattern(target.removeprefix("re:"))
            for target in sorted(self._plain)
            if target.startswith("re:")
        }

    def best_match(self, module: ModuleInfo) -> str | None:
        """The library's own order: a name, then the first expression by its text, then a class."""
        if module.name in self._plain:
            return module.name
        matching = (text for text, pattern in self._patterns.items() if pattern.match(module.name))
        return next(matching, None) or min(self._plain & module.classes, default=None)


def _scheme_of(group: Fields, scale_dtype: torch.dtype) -> Scheme | None:
    """None for a group that quantises no weights, such as attention's."""
    group.refuse("output_activations")
    inputs = group.child("input_activations")
    if inputs:
        inputs.skip(*inputs)  # each token gets its own scale, whatever they say
    weights = group.child("weights")
    if weights is None:
        group.skip("format")
        return None
    weights.refuse("dynamic")
    weights.skip(*_INCIDENTAL)
    order = weights.choice("actorder", _ORDERS_WITH_INDEX + _ORDERS_WITHOUT_INDEX, False)
    scheme: Scheme
    if weights.choice("type", ["int", "float"], "int") == "int":
        weights.choice("num_bits", [4])
        group.refuse("input_activations")
        scheme = PackedInt4(
            _int4_group_size(weights),
            weights.get("symmetric", bool, True),
            scale_dtype,
            has_group_index=order in _ORDERS_WITH_INDEX,
        )
    else:
        weights.choice("symmetric", [True], True)
        scheme = _fp8(weights, inputs) if weights.choice("num_bits", [8, 4]) == 8 else _fp4(weights)
    group.choice("format", _FORMATS, _FORMATS[0])
    return scheme


def _int4_group_size(weights: Fields) -> int | None:
    size = weights.group_size(default=None)
    implied = "group" if size else "channel"
    if weights.choice("strategy", ["group", "channel"], implied) != implied:
        raise weights.invalid("group_size", "positive for groups, and null for channels")
    return size


def _fp8(weights: Fields, inputs: Fields | None) -> Fp8:
    if inputs:
        inputs.choice("type", ["float"])
        inputs.choice("num_bits", [8], 8)
    strategy = weights.choice("strategy", ["tensor", "channel", "block"], "tensor")
    weights.choice("group_size", [-1], -1)
    if strategy != "block":
        return Fp8(1 if strategy == "channel" else None, quantizes_inputs=inputs is not None)
    if not (block := weights.sizes("block_structure")):
        raise weights.invalid("block_structure", "two positive integers")
    return Fp8(*block, quantizes_inputs=inputs is not None)


def _fp4(weights: Fields) -> Scheme:
    if weights.choice("group_size", [Nvfp4.group_size, Mxfp4.group_size]) == Nvfp4.group_size:
        weights.choice("strategy", ["tensor_group"], "tensor_group")
        return Nvfp4()
    weights.choice("strategy", ["group"], "group")
    return Mxfp4()
