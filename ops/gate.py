"""The gate GEMM: a router's linear, which has few outputs and often wants them in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import lora_reference as reference
from .layout import LoRA


@torch.library.custom_op("compiled_lora::gate_gemm", mutates_args=())
def gate_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    tile_tables: Sequence[Tensor],
    a: Tensor | None = None,
    b: Tensor | None = None,
    spans: Tensor | None = None,
    scales: Tensor | None = None,
    *,
    reads_ahead: bool = False,
) -> Tensor:
    """A router's logits: `fused_linear` for one weight, in `out_dtype`. Mutates nothing.

    On a GPU, the table for the card picks our kernel or the vendor library's by the token count.
    """
    lora = LoRA.if_active(tile_tables, a, b, spans, scales)
    biases = [] if bias is None else [bias]
    if x.is_cuda:
        from .kernels import lora as kernels

        operands = (x.contiguous(), [weight], biases, lora)
        return kernels.linear(*operands, "gate", out_dtype, reads_ahead=reads_ahead)[0]
    return reference.linear(x, [weight], biases, lora)[0].to(out_dtype)


@gate_gemm.register_fake
def _(
    x: Tensor, weight: Tensor, bias: object, out_dtype: torch.dtype, *_: object, **__: object
) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=out_dtype)


def gate_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """A router's logits: x weight^T + bias.

    Works under `torch.compile(fullgraph=True)` and in a CUDA graph. For inference only.

    Args:
        x: [..., K].
        weight: [E, K].
        bias: [E].
        out_dtype: x's dtype, the default, or float32, which a GPU gives without rounding first.
    """
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x {tuple(x.shape)} and weight {tuple(weight.shape)} must be [..., K] and [E, K]"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; expected {tuple(weight.shape[:1])}")
    if any(t is not None and (t.dtype, t.device) != (x.dtype, x.device) for t in (weight, bias)):
        raise ValueError("weight and bias must have the dtype and device of x")
    if out_dtype not in (None, x.dtype, torch.float32):
        raise ValueError(f"out_dtype must be x's dtype or float32, not {out_dtype}")
    bias = None if bias is None else bias.contiguous()
    y: Tensor = gate_gemm(x.reshape(-1, x.shape[-1]), weight, bias, out_dtype or x.dtype, [])
    return y.view(*x.shape[:-1], weight.shape[0])
