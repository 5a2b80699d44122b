"""Quantises keys and values for an FP8 KV cache, where RoPE's kernel does not write them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .fp8 import narrow_to_e4m3
from .gpu import Gpu, launch

_BLOCK = 1024


@triton.jit
def as_cached(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What a cache stores for x: itself, or e4m3's bytes if the cache has a scale."""
    if scale is not None:
        # Plain division is approximate, which would break ties differently from PyTorch.
        x = narrow_to_e4m3(tl.div_rn(x.to(tl.float32), scale))
    return x


@triton.jit
def _quantize_block(
    out: tl.tensor, x: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    elements = tl.program_id(0).to(tl.int64) * WIDTH + n
    tl.store(out + elements, as_cached(tl.load(x + elements, n < WIDTH), scale), n < WIDTH)


@triton.jit
def quantize_kv_kernel(
    k_out: tl.tensor,
    v_out: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    kv_scales: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`quantize_kv` for a block of one token's keys and values. The grid is (tokens, blocks)."""
    key_scale, value_scale = tl.load(kv_scales), tl.load(kv_scales + 1)
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    _quantize_block(k_out, k, key_scale, KEY_WIDTH, BLOCK)
    _quantize_block(v_out, v, value_scale, VALUE_WIDTH, BLOCK)


def quantize_kv(k: Tensor, v: Tensor, kv_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The GPU path of `ops.quantize_kv.quantize_kv`, for contiguous tensors."""
    k_out, v_out = (torch.empty_like(x, dtype=torch.uint8) for x in (k, v))
    key_width, value_width = (x.shape[1:].numel() for x in (k, v))
    grid = (len(k), triton.cdiv(max(key_width, value_width), _BLOCK))
    launch(
        quantize_kv_kernel, grid, Gpu.of(k.device), k_out, v_out, k, v, kv_scales,
        KEY_WIDTH=key_width, VALUE_WIDTH=value_width, BLOCK=_BLOCK,
    )  # fmt: skip
    return k_out, v_out
