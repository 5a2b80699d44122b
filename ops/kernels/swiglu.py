"""silu(gate) * up: in the epilogue of the two GEMMs, or as a kernel of its own."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import layout
from .blocks import (
    LOOKUP_TILES,
    OutputBlock,
    TileStorage,
    add_bias,
    apply_gate,
    apply_vectors,
    expand_step,
    load_spans,
    load_starts,
    own_tasks,
    span_union,
    zeros,
)
from .gpu import Gpu, launch
from .operands import LoRAOperands, expand_arguments, with_row_stride
from .products import apply_scales, multiply
from .tuning import LinearConfig
from .widen import DENSE, Factors, QuantizedOperands, WeightRows, code_columns, codes_block

_BLOCK = 2048


@triton.jit(do_not_specialize=["tokens", "num_tiles"])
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
    tile_tables: tl.tuple,
    spans: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    num_tiles: tl.tensor,
    table_stride: tl.tensor,
    b_stride: tl.tensor,
    factors: Factors,
    VECTORS: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
    EXPAND_STAGES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """y = silu(gate) * up, for the two linears of x, with LoRA if there is an h.

    Like `linear_kernel` with descriptors, but a program takes the same block of both slices.
    """
    if DEPENDENT and h is None:
        tl.extra.cuda.gdc_wait()
    BLOCK_TILES: tl.constexpr = BLOCK_R // layout.TILE_RANK
    row_blocks, column_blocks = tl.cdiv(tokens, BLOCK_M), tl.cdiv(outputs, BLOCK_N)
    first_block, end_block, block_step = own_tasks(row_blocks * column_blocks, PERSISTENT)
    for block in range(first_block, end_block, block_step):
        row_block, column_block = tl.swizzle2d(
            block // column_blocks, block % column_blocks, row_blocks, column_blocks, 16
        )
        m0, n0 = row_block * BLOCK_M, column_block * BLOCK_N
        m, n = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
        if h is not None:
            first_tile, end_tile = load_spans(spans, m, m < tokens, num_tiles, width)
        gate, up = zeros(BLOCK_M, BLOCK_N, TRANSPOSED), zeros(BLOCK_M, BLOCK_N, TRANSPOSED)
        gate_rows = WeightRows(0, 0, n, outputs, inputs)
        up_rows = WeightRows(1, 0, n, outputs, inputs)
        for k0 in tl.range(0, inputs, BLOCK_K, num_stages=STAGES):
            x_block, column = x.load([m0, k0]), code_columns(k0, w_gate.dtype)
            gate_block, up_block = w_gate.load([n0, column]), w_up.load([n0, column])
            gate = multiply(gate, x_block, gate_block, k0, gate_rows, factors, ENCODING, TRANSPOSED)
            up = multiply(up, x_block, up_block, k0, up_rows, factors, ENCODING, TRANSPOSED)

        if DEPENDENT:
            tl.extra.cuda.gdc_launch_dependents()
        gate = apply_scales(gate, m, m < tokens, gate_rows, factors, ENCODING, TRANSPOSED)
        up = apply_scales(up, m, m < tokens, up_rows, factors, ENCODING, TRANSPOSED)
        if biases is not None:
            gate = add_bias(gate, biases[0] + n, n < outputs, TRANSPOSED)
            up = add_bias(up, biases[1] + n, n < outputs, TRANSPOSED)
        if h is not None:
            begin, end = span_union(first_tile, end_tile, num_tiles)
            out = OutputBlock(first_tile, end_tile, n, n < outputs)
            storage = TileStorage(b, b_stride, scales, num_tiles, table_stride)
            h_gate = h + m.to(tl.int64) * width
            h_up = h + (tokens + m).to(tl.int64) * width
            vector_starts = tl.full((LOOKUP_TILES,), -1, tl.int64)
            # As in `add_lora`, but one loop for both, so that their loads are waited for together.
            for lookup in range(begin, end, LOOKUP_TILES):
                gate_starts, vector_starts = load_starts(
                    vector_starts, tile_tables[0], lookup, end, table_stride, VECTORS
                )
                up_starts, vector_starts = load_starts(
                    vector_starts, tile_tables[1], lookup, end, table_stride, VECTORS
                )
                if DEPENDENT:
                    tl.extra.cuda.gdc_wait()
                stop = tl.minimum(end, lookup + LOOKUP_TILES)
                for step in tl.range(lookup, stop, BLOCK_TILES, num_stages=EXPAND_STAGES):
                    gate = expand_step(
                        gate, gate_starts, lookup, step, h_gate, out, storage, BLOCK_R, TRANSPOSED
                    )
                    up = expand_step(
                        up, up_starts, lookup, step, h_up, out, storage, BLOCK_R, TRANSPOSED
                    )
            if DEPENDENT:
                tl.extra.cuda.gdc_wait()
            if VECTORS:
                has_vectors = tl.max(vector_starts) >= 0
                gate = apply_vectors(
                    gate, begin, end, has_vectors, tile_tables[0], out, storage, TRANSPOSED
                )
                up = apply_vectors(
                    up, begin, end, has_vectors, tile_tables[1], out, storage, TRANSPOSED
                )
        result = apply_gate(gate, up).to(y.dtype)
        y.store([m0, n0], result.T if TRANSPOSED else result)


@triton.jit
def activation_kernel(
    y: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """y = silu(gate) * up, for one block of one row."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64)
    offsets = row * stride + n
    g = tl.load(gate + offsets, n < width).to(tl.float32)
    result = apply_gate(g, tl.load(up + offsets, n < width).to(tl.float32))
    tl.store(y + row * width + n, result.to(y.dtype.element_ty), n < width)


def launch_swiglu(
    gpu: Gpu,
    config: LinearConfig,
    y: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    lora: LoRAOperands | None,
    quantized: QuantizedOperands = DENSE,
) -> None:
    """Write silu(gate) * up to y, where `weights` are the gate's and the up projection's."""
    descriptor = TensorDescriptor.from_tensor
    tokens, outputs = y.shape
    blocks = triton.cdiv(tokens, config.block_m) * triton.cdiv(outputs, config.block_n)
    launch(
        swiglu_kernel, (min(blocks, gpu.processors) if config.persistent else blocks,), gpu,
        descriptor(with_row_stride(x), [config.block_m, config.block_k]),
        *(descriptor(weight, codes_block(config, weight)) for weight in weights),
        descriptor(y, [config.block_m, config.block_n]),
        tuple(biases) or None, tokens, x.shape[1], outputs,
        **expand_arguments(lora), **quantized.arguments, **config.constants,
        TRANSPOSED=config.transposed, PERSISTENT=config.persistent,
    )  # fmt: skip


def activate(gpu: Gpu, gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for two tensors or two halves of one. It may overwrite `gate`."""
    tokens, width = gate.shape
    y = gate if gate.is_contiguous() else gate.new_empty(gate.shape)
    grid = (tokens, triton.cdiv(width, _BLOCK))
    launch(
        activation_kernel, grid, gpu, y, gate, up, width, gate.stride(0), BLOCK=_BLOCK, num_warps=8
    )
    return y
