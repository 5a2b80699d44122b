"""Quantises a step's keys and values for an FP8 KV cache.

The cache holds e4m3 as bytes, since Triton, and so Inductor, lacks that type on some GPUs.
"""

import torch
from torch import Tensor

from .packed import FP8, FP8_MAX


@torch.library.custom_op("compiled_lora::quantize_kv", mutates_args=())
def quantize_kv(k: Tensor, v: Tensor, kv_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of k / kv_scales[0] and of v / kv_scales[1], each rounded to the nearest e4m3.

    Sizes above 448 become 448, so only NaN gives NaN. k and v are [T, kv_heads, size], and
    `kv_scales` is float32.
    """
    k, v = k.contiguous(), v.contiguous()
    if k.is_cuda:
        from .kernels import quantize_kv as kernels

        return kernels.quantize_kv(k, v, kv_scales)
    key_scale, value_scale = kv_scales
    return _to_bytes(k, key_scale), _to_bytes(v, value_scale)


@quantize_kv.register_fake
def _(k: Tensor, v: Tensor, kv_scales: Tensor) -> tuple[Tensor, Tensor]:
    return k.new_empty(k.shape, dtype=torch.uint8), v.new_empty(v.shape, dtype=torch.uint8)


def widen(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The numbers that a cache's bytes stand for, before their scale. Every float type has them."""
    return codes.view(FP8).to(dtype)


def _to_bytes(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
