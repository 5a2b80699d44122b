"""The methods that have one scheme, and a list of the modules that do not get it."""

from ..schemes import Awq, Bitsandbytes, Fp8, Mxfp4, Scheme
from ..schemes.bitsandbytes import TABLES
from .base import Method, ModuleInfo, ModuleList
from .fields import Fields
from .gptq import CALIBRATION_FIELDS


class _UniformMethod(Method):
    """As in transformers, the head is left whole unless a list is given that lacks it."""

    def __init__(self, scheme: Scheme, fields: Fields, *skip_lists: str) -> None:
        self._scheme = scheme
        self._skips_head = all(fields.raw(name) is None for name in skip_lists)
        self._skipped = ModuleList(fields.texts(*skip_lists), fields.pattern)

    def scheme_for(self, module: ModuleInfo) -> Scheme | None:
        is_skipped = module.name in self._skipped or (module.is_head and self._skips_head)
        return None if is_skipped else self._scheme

    def schemes(self) -> list[Scheme]:
        return [self._scheme]


class Fp8Method(_UniformMethod):
    """FP8 by block, as DeepSeek and Qwen publish it, or by tensor."""

    names = ("fp8",)

    def __init__(self, fields: Fields) -> None:
        fields.choice("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
        fields.choice("activation_scheme", ["dynamic", "static"], "dynamic")
        fields.choice("scale_fmt", ["float", "ue8m0"], "float")
        fields.choice("expert_dtype", ["fp8"], "fp8")
        fields.choice("kv_cache_scheme", ["static"], "static")
        # The tensors show which embeddings are quantised. The other is transformers' own choice.
        fields.skip("modules_to_convert", "dequantize")
        outputs, inputs = fields.sizes("weight_block_size") or (None, None)
        scheme = Fp8(outputs, inputs, quantizes_inputs=True)
        super().__init__(scheme, fields, "modules_to_not_convert", "ignored_layers")


class BitsandbytesMethod(_UniformMethod):
    """bitsandbytes in 4 bits."""

    names = ("bitsandbytes",)

    def __init__(self, fields: Fields) -> None:
        fields.refuse("load_in_8bit", "_load_in_8bit")
        if not (fields.get("load_in_4bit", bool) or fields.get("_load_in_4bit", bool)):
            raise fields.invalid("load_in_4bit", "true")
        fields.skip("_load_in_4bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage")
        fields.skip(*(name for name in fields if name.startswith("llm_int8_")))
        scheme = Bitsandbytes(
            fields.choice("bnb_4bit_quant_type", TABLES, "fp4"),
            is_nested=fields.get("bnb_4bit_use_double_quant", bool, False),
        )
        super().__init__(scheme, fields, "llm_int8_skip_modules")


class AwqMethod(_UniformMethod):
    """AWQ in 4 bits."""

    names = ("awq", "awq_marlin", "moe_wna16")

    def __init__(self, fields: Fields) -> None:
        fields.choice("bits", [4], 4)
        fields.choice("zero_point", [True, False], True)  # the zeros are saved either way
        for name in ("version", "format", "checkpoint_format"):
            fields.choice(name, ["gemm"], "gemm")
        if fields.raw("backend") == "llm-awq":
            raise fields.unsupported("backend")
        fields.skip(*CALIBRATION_FIELDS, "sym", "desc_act", "lm_head", "pack_dtype")
        fields.skip("do_fuse", "fuse_max_seq_len", "modules_to_fuse")
        scheme = Awq(fields.group_size(default=128), is_symmetric=False)
        super().__init__(scheme, fields, "modules_to_not_convert")


class Mxfp4Method(_UniformMethod):
    """gpt-oss's experts."""

    names = ("mxfp4", "gpt_oss_mxfp4")

    def __init__(self, fields: Fields) -> None:
        fields.skip("dequantize")
        scheme = Mxfp4(codes_part="blocks", scales_part="scales")
        super().__init__(scheme, fields, "modules_to_not_convert")

    def scheme_for(self, module: ModuleInfo) -> Scheme | None:
        return super().scheme_for(module) if module.is_expert else None
