"""Launches the shrink and linear kernels for the ops in `ops.lora`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..layout import MAX_SLICES
from ..lora_reference import base_outputs
from . import gpu as gpus
from . import tuning
from .linear import linear_kernel
from .shrink import shrink_kernel
from .tuning import LinearConfig, ShrinkConfig

_T = TypeVar("_T")


class _Expand(NamedTuple):
    h: Tensor
    b: Tensor
    tiles: Sequence[Tensor]
    spans: Tensor
    capacity: int


def shrink_into(
    h: Tensor, x: Tensor, a: Tensor, tiles: Sequence[Tensor], spans: Tensor, scales: Tensor
) -> None:
    gpu = gpus.describe(x.device)
    config = tuning.choose(tuning.table(gpu, x.dtype), len(x)).shrink
    if len(scales):
        _shrink(gpu, config, h, x, a, tiles, spans.contiguous(), scales.contiguous())


def expand_into(
    ys: Sequence[Tensor],
    h: Tensor,
    b: Tensor,
    tiles: Sequence[Tensor],
    spans: Tensor,
    scales: Tensor,
) -> None:
    config = tuning.choose(tuning.UNTUNED, len(spans)).adapted
    if len(scales):
        expand = _Expand(h, b, tiles, spans.contiguous(), len(scales))
        _linear(gpus.describe(h.device), config, ys, expand=expand)


def linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    gpu = gpus.describe(x.device)
    config = _choose(gpu, x, weights).plain
    if not config.fused:
        return base_outputs(x, weights, biases)
    ys = [x.new_empty(len(x), len(weight)) for weight in weights]
    _linear(gpu, config, ys, x, weights, biases)
    return ys


def adapted_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    tiles: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    spans: Tensor,
    scales: Tensor,
    width: int,
) -> list[Tensor]:
    gpu = gpus.describe(x.device)
    settings = _choose(gpu, x, weights)
    spans, scales = spans.contiguous(), scales.contiguous()
    h = x.new_empty(len(weights), len(x), width)
    expand = _Expand(h, b, tiles, spans, len(scales))
    if settings.adapted.fused:
        ys = [x.new_empty(len(x), len(weight)) for weight in weights]
        _shrink(gpu, settings.shrink, h, x, a, tiles, spans, scales)
        _linear(gpu, settings.adapted, ys, x, weights, biases, expand)
        return ys
    # The library's GEMM cannot be launched as a dependent, so shrink overlaps it from a stream.
    main, side = torch.cuda.current_stream(x.device), _side_stream(x.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        _shrink(gpu, settings.shrink, h, x, a, tiles, spans, scales)
    ys = base_outputs(x, weights, biases)
    main.wait_stream(side)
    _linear(gpu, settings.adapted, ys, expand=expand)
    return ys


def _choose(gpu: gpus.Gpu, x: Tensor, weights: Sequence[Tensor]) -> tuning.Tuning:
    if not 0 < len(weights) <= MAX_SLICES:
        raise ValueError(f"a fused linear takes 1 to {MAX_SLICES} weights, not {len(weights)}")
    # The tables assume contiguous rows that 16-byte loads can reach.
    aligned = all(
        t.is_contiguous() and not (t.data_ptr() % 16 or t.shape[1] % 8) for t in (x, *weights)
    ) and not any(len(weight) % 8 for weight in weights)
    rows = tuning.table(gpu, x.dtype) if aligned and len(x) else tuning.UNTUNED
    return tuning.choose(rows, len(x), sum(map(len, weights)))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _padded(items: Sequence[_T]) -> tuple[_T, ...]:
    """Kernels always take three slices, so that one build serves any number."""
    return (*items, *[items[0]] * (MAX_SLICES - len(items)))


def _table_stride(tiles: Sequence[Tensor]) -> int:
    strides = {table.stride() for table in tiles}
    stride, inner = strides.pop()
    if strides or inner != 1:
        raise ValueError("the tile tables of one linear must share a stride, with adjacent columns")
    return stride


def _shrink(
    gpu: gpus.Gpu,
    config: ShrinkConfig,
    h: Tensor,
    x: Tensor,
    a: Tensor,
    tiles: Sequence[Tensor],
    spans: Tensor,
    scales: Tensor,
) -> None:
    slices, tokens, width = h.shape
    grid = (triton.cdiv(tokens, config.block_m) * config.lanes * slices,)
    gpus.launch(
        shrink_kernel, grid, gpu,
        h, x, a, _padded(tiles), spans, scales,
        tokens, x.shape[1], width, len(scales), _table_stride(tiles), slices,
        LANES=config.lanes, BLOCK_M=config.block_m, BLOCK_K=config.block_k,
        num_stages=config.stages,
    )  # fmt: skip


def _linear(
    gpu: gpus.Gpu,
    config: LinearConfig,
    ys: Sequence[Tensor],
    x: Tensor | None = None,
    weights: Sequence[Tensor] = (),
    biases: Sequence[Tensor] = (),
    expand: _Expand | None = None,
) -> None:
    def operands(tensors: Sequence[Tensor], *block: int) -> tuple[Any, ...]:
        if not tensors:
            return (None,) * MAX_SLICES
        if config.descriptors:
            return _padded([TensorDescriptor.from_tensor(t, list(block)) for t in tensors])
        return _padded(tensors)

    tokens, sizes = len(ys[0]), [y.shape[1] for y in ys]
    blocks = triton.cdiv(tokens, config.block_m) * sum(
        triton.cdiv(size, config.block_n) for size in sizes
    )
    lora: tuple[Any, ...] = (None, None, None, None, 0, 0, 0, 0)
    if expand is not None:
        h, b, tiles, spans, capacity = expand
        lora = (h, b, _padded(tiles), spans, h.shape[2], capacity, _table_stride(tiles), b.shape[1])
    gpus.launch(
        linear_kernel, (min(blocks, gpu.processors) if config.persistent else blocks,), gpu,
        operands([] if x is None else [x], config.block_m, config.block_k)[0],
        *operands(weights, config.block_n, config.block_k),
        *operands(ys, config.block_m, config.block_n),
        _padded(biases) if biases else None, (*sizes, *[0] * (MAX_SLICES - len(sizes))),
        tokens, 0 if x is None else x.shape[1], *lora,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        BLOCK_R=config.block_r, TRANSPOSED=config.transposed, DESCRIPTORS=config.descriptors,
        num_stages=config.stages, num_warps=config.warps,
    )  # fmt: skip
