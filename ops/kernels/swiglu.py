"""silu(gate) * up: in the epilogue of the two GEMMs, or as a kernel of its own."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import gpu as gpus
from .blocks import (
    CHUNK,
    accumulate,
    add_bias,
    apply_vectors,
    expand_step,
    load_spans,
    load_starts,
    span_union,
    zeros,
)
from .shrink import Tiles, expand_arguments
from .tuning import LinearConfig

_BLOCK = 2048


@triton.jit(do_not_specialize=["tokens", "capacity"])
def swiglu_kernel(
    x: tl.tensor,
    w_gate: tl.tensor,
    w_up: tl.tensor,
    y: tl.tensor,
    biases: tl.tuple,
    tokens: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    table_stride: tl.tensor,
    b_stride: tl.tensor,
    VECTORS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Like `linear_kernel` with descriptors, but a program takes the same block of both slices."""
    if DEPENDENT:
        if h is None:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    row_blocks, column_blocks = tl.cdiv(tokens, BLOCK_M), tl.cdiv(outputs, BLOCK_N)
    for block in range(tl.program_id(0), row_blocks * column_blocks, tl.num_programs(0)):
        row_block, column_block = tl.swizzle2d(
            block // column_blocks, block % column_blocks, row_blocks, column_blocks, 16
        )
        m0, n0 = row_block * BLOCK_M, column_block * BLOCK_N
        m, n = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
        if h is not None:
            first, last = load_spans(spans, m, m < tokens, capacity, width)
        gate, up = zeros(BLOCK_M, BLOCK_N, TRANSPOSED), zeros(BLOCK_M, BLOCK_N, TRANSPOSED)
        for done in range(0, inputs, BLOCK_K):
            x_block = x.load([m0, done])
            gate_block, up_block = w_gate.load([n0, done]), w_up.load([n0, done])
            gate = accumulate(gate, x_block, gate_block, TRANSPOSED)
            up = accumulate(up, x_block, up_block, TRANSPOSED)

        if biases is not None:
            gate = add_bias(gate, biases[0] + n, n < outputs, TRANSPOSED)
            up = add_bias(up, biases[1] + n, n < outputs, TRANSPOSED)
        if h is not None:
            begin, end = span_union(first, last, capacity)
            cells, pool = (first, last, end, n, n < outputs), (b, scales, table_stride, b_stride)
            h_gate, h_up = h + m.to(tl.int64) * width, h + (tokens + m).to(tl.int64) * width
            marks = tl.full((CHUNK,), -1, tl.int64)
            # As in `add_lora`, but one loop for both, so that their loads are waited for together.
            for chunk in range(begin, end, CHUNK):
                gates, marks = load_starts(marks, tables[0], chunk, end, table_stride, VECTORS)
                ups, marks = load_starts(marks, tables[1], chunk, end, table_stride, VECTORS)
                if DEPENDENT:
                    tl.extra.cuda.gdc_wait()
                stop = tl.minimum(end, chunk + CHUNK)
                for step in tl.range(chunk, stop, BLOCK_R // 16, num_stages=EXPAND_STAGES):
                    gate = expand_step(
                        gate, gates, chunk, step, h_gate, cells, pool, BLOCK_R, TRANSPOSED
                    )
                    up = expand_step(up, ups, chunk, step, h_up, cells, pool, BLOCK_R, TRANSPOSED)
            if DEPENDENT:
                tl.extra.cuda.gdc_wait()
            if VECTORS:
                is_marked = tl.max(marks) >= 0
                gate = apply_vectors(gate, begin, is_marked, tables[0], cells, pool, TRANSPOSED)
                up = apply_vectors(up, begin, is_marked, tables[1], cells, pool, TRANSPOSED)
        result = (gate * tl.sigmoid(gate) * up).to(y.dtype)
        y.store([m0, n0], result.T if TRANSPOSED else result)


@triton.jit
def activation_kernel(
    gate: tl.tensor, up: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = tl.program_id(0).to(tl.int64) * width + n
    g = tl.load(gate + cells, n < width).to(tl.float32)
    result = g * tl.sigmoid(g) * tl.load(up + cells, n < width).to(tl.float32)
    tl.store(gate + cells, result.to(gate.dtype.element_ty), n < width)


def launch_swiglu(
    gpu: gpus.Gpu,
    config: LinearConfig,
    y: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    tiles: Tiles | None,
) -> None:
    describe, (tokens, outputs) = TensorDescriptor.from_tensor, y.shape
    blocks = triton.cdiv(tokens, config.block_m) * triton.cdiv(outputs, config.block_n)
    gpus.launch(
        swiglu_kernel, (min(blocks, gpu.processors) if config.persistent else blocks,), gpu,
        describe(x, [config.block_m, config.block_k]),
        *(describe(weight, [config.block_n, config.block_k]) for weight in weights),
        describe(y, [config.block_m, config.block_n]),
        tuple(biases) or None, tokens, x.shape[1], outputs,
        **expand_arguments(tiles), **config.constants, TRANSPOSED=config.transposed,
    )  # fmt: skip


def activate_in_place(gpu: gpus.Gpu, gate: Tensor, up: Tensor) -> Tensor:
    tokens, width = gate.shape
    grid = (tokens, triton.cdiv(width, _BLOCK))
    gpus.launch(activation_kernel, grid, gpu, gate, up, width, BLOCK=_BLOCK, num_warps=8)
    return gate
