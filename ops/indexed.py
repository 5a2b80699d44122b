"""The public LoRA op: a stack of adapters, and an index for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import MAX_RANK, TILE_RANK, tile_count
from .lora import fused_linear


def lora_linear(
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    indices: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float | Tensor = 1.0,
) -> Tensor:
    """A linear in which each row chooses its own adapter from a stack.

    y[m] = x[m] weight^T + bias + scale[i] * x[m] lora_a[i]^T lora_b[i]^T, where i = indices[m].

    Works under `torch.compile(fullgraph=True)` and in a CUDA graph. For inference only.

    Args:
        x: [..., K].
        weight: [N, K].
        lora_a: [L, r, K], finite. Unless r is a multiple of 16, each call pads a copy.
        lora_b: [L, N, r], likewise.
        indices: integers [...], one a row; -1 means no adapter. Any other value outside [0, L)
            is an indexing error. The op is quickest when the indices are sorted.
        bias: [N].
        scale: one factor for all adapters, or [L].
    """
    _check(x, weight, lora_a, lora_b, indices, bias)
    adapters, rank, inputs = lora_a.shape
    outputs = weight.shape[0]
    tiles_each = tile_count(rank)
    width = tiles_each * TILE_RANK
    if width != rank:
        lora_a = F.pad(lora_a, (0, 0, 0, width - rank))
        lora_b = F.pad(lora_b, (0, width - rank))

    tile = torch.arange(adapters * tiles_each, device=x.device)
    a_starts = tile * TILE_RANK * inputs
    b_starts = tile // tiles_each * outputs * width + tile % tiles_each * TILE_RANK
    # Entry i + 1 is adapter i's span, and entry 0 is empty.
    ends = torch.arange(adapters + 1, dtype=torch.int32, device=x.device) * tiles_each
    spans = torch.stack([(ends - tiles_each).clamp(min=0), ends], dim=1)
    scales = torch.ones(adapters, dtype=torch.float32, device=x.device) * scale

    y: Tensor
    (y,) = fused_linear(
        x.reshape(-1, inputs),
        [weight],
        [] if bias is None else [bias.contiguous()],
        [torch.stack([a_starts, b_starts], dim=1)],
        lora_a.contiguous(),
        lora_b.contiguous().view(-1, width),
        spans.index_select(0, indices.reshape(-1).long() + 1),
        scales.float()[:, None].expand(-1, tiles_each).flatten().contiguous(),
    )
    return y.view(*x.shape[:-1], outputs)


def _check(
    x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, indices: Tensor, bias: Tensor | None
) -> None:
    if weight.dim() != 2 or lora_a.dim() != 3:
        raise ValueError("weight must be [N, K] and lora_a must be [L, r, K]")
    outputs, inputs = weight.shape
    adapters, rank, _ = lora_a.shape
    if not 0 < rank <= MAX_RANK:
        raise ValueError(f"the rank must be between 1 and {MAX_RANK}, not {rank}")
    if indices.is_floating_point() or indices.shape != x.shape[:-1] or indices.device != x.device:
        raise ValueError("indices must hold one integer for each row of x, on x's device")
    for name, tensor, shape in (
        ("x", x, (*x.shape[:-1], inputs)),
        ("lora_a", lora_a, (adapters, rank, inputs)),
        ("lora_b", lora_b, (adapters, outputs, rank)),
        ("bias", bias, (outputs,)),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
        if tensor.dtype != weight.dtype or tensor.device != weight.device:
            raise ValueError(f"{name} must have the dtype and device of weight")
