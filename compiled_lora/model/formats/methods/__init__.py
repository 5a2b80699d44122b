"""Reads a checkpoint's quantization_config: a class for each `quant_method`, behind `Method`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .base import Method, ModuleInfo
from .compressed_tensors import CompressedTensorsMethod
from .fields import Fields
from .gptq import GptqMethod
from .modelopt import ModelOptMethod
from .uniform import AwqMethod, BitsandbytesMethod, Fp8Method, Mxfp4Method

__all__ = ["Method", "ModuleInfo", "ParsedConfig", "parse_quantization_config"]


class ParsedConfig(NamedTuple):
    """A quantization_config that we can serve."""

    method: Method
    unknown_fields: list[str]


def parse_quantization_config(values: object, dtype: torch.dtype) -> ParsedConfig:
    """`dtype` is the checkpoint's. Raises UnsupportedModelError for any other scheme."""
    fields = Fields(values, "quantization_config")
    readers: dict[str, Callable[[Fields], Method]] = {
        "compressed-tensors": lambda fields: CompressedTensorsMethod(fields, dtype),
        "fp8": Fp8Method,
        "bitsandbytes": BitsandbytesMethod,
        "awq": AwqMethod,
        "gptq": GptqMethod,
        "mxfp4": Mxfp4Method,
        "modelopt": ModelOptMethod,
    }
    method = readers[fields.choice("quant_method", readers, _implied_method(fields))](fields)
    return ParsedConfig(method, fields.unread())


def _implied_method(fields: Fields) -> str | None:
    """Early releases of two writers give no `quant_method`."""
    if {"quant_algo", "quantization"} & {*fields}:
        return "modelopt"
    return "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & {*fields} else None
