"""The config of NVIDIA's ModelOpt, as it stands in config.json or in hf_quant_config.json."""

import fnmatch
import re
from typing import Final

from ....errors import quote
from ..schemes import Fp8, Nvfp4, Scheme
from .base import Method, ModuleInfo, ModuleList
from .fields import Fields

_MIXED: Final = "MIXED_PRECISION"
_ALGORITHMS: Final = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")


class ModelOptMethod(Method):
    """`quant_algo` gives the scheme of all linears, or else `quantized_layers` gives each one's."""

    names = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed")
    is_exhaustive = True

    def __init__(self, fields: Fields) -> None:
        fields.skip("producer", "quant_library")
        fields = fields.child("quantization") or fields
        # These repeat `quant_algo`, or are about how vLLM fuses linears.
        fields.skip("config_groups", "packed_modules_mapping")
        self._read_kv_cache_scheme(fields)
        if (kv_cache := fields.get("kv_cache_quant_algo", str, "FP8")) != "FP8":
            self.kv_cache_refusal = f"its kv_cache_quant_algo is {quote(kv_cache)}"
        self._excluded = ModuleList(fields.texts("exclude_modules", "ignore"), _as_glob)
        self._by_module: dict[str, Scheme] = {}
        self._scheme = None
        if fields.raw("quant_algo") == _MIXED:
            layers = fields.children("quantized_layers")
            self._by_module = {name: _scheme_of(layer) for name, layer in layers.items()}
        elif fields.raw("quant_algo") is not None:
            self._scheme = _scheme_of(fields)

    def scheme_for(self, module: ModuleInfo) -> Scheme | None:
        name = module.name
        while name and name not in self._by_module:  # one entry may stand for all of the experts
            name = name.rpartition(".")[0]
        if name:
            return self._by_module[name]
        return None if module.name in self._excluded else self._scheme

    def schemes(self) -> list[Scheme]:
        return [self._scheme] if self._scheme else list(self._by_module.values())


def _scheme_of(fields: Fields) -> Scheme:
    algorithm = fields.choice("quant_algo", _ALGORITHMS)
    fields.refuse("has_zero_point", "pre_quant_scale")
    if algorithm == "FP8_PB_WO":
        size = fields.group_size(default=128)
        return Fp8(size, size)
    if algorithm.startswith("FP8"):
        fields.skip("group_size")  # older releases write one whatever the algorithm
        return Fp8(None if algorithm == "FP8" else 1, quantizes_inputs=True)
    fields.choice("group_size", [Nvfp4.group_size], Nvfp4.group_size)
    return Nvfp4(codes_part="weight", overall_part="weight_scale_2", overall_divides=False)


def _as_glob(entry: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(entry))
