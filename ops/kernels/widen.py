"""Widens quantised codes to a 16- or 32-bit type: in a GEMM's registers, or into a whole tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import packed
from ..layout import QuantizedRows
from ..packed import FP8, Packed
from . import ptx
from .blocks import pick
from .fp8 import widen_e4m3
from .gpu import Gpu, launch
from .operands import pad_slices
from .tuning import LinearConfig, promotes_fp8_sums

_BLOCK_N = 32
_BLOCK_K = 256


@dataclass(frozen=True)
class Encoding:
    """What a kernel must know of its weights when it is built."""

    group_size: int
    table: tuple[float, ...]
    ptx: str
    """Widens 4-bit codes to the inputs' dtype, if that has 16 bits."""
    promotes_sums: bool
    """Whether each step's product of FP8 by FP8 starts from zero, and is added in float32."""


class Factors(NamedTuple):
    """The scales and zeros of a GEMM's operands. The weights' have a tensor for each slice."""

    x_scales: tl.tensor
    row_scales: tl.tuple
    group_scales: tl.tuple
    zeros: tl.tuple


class WeightRows(NamedTuple):
    """The rows of a weight that a block reads, by which their factors are found."""

    slice_id: tl.tensor
    expert: tl.tensor
    n: tl.tensor
    outputs: tl.tensor
    inputs: tl.tensor


class QuantizedOperands(NamedTuple):
    """Quantised weights as the GEMM kernels take them. The defaults stand for dense ones."""

    factors: Factors | None = None
    encoding: Encoding | None = None

    @classmethod
    def of(
        cls,
        weights: Sequence[Packed[Tensor]],
        dtype: torch.dtype,
        rows: QuantizedRows | None = None,
    ) -> "QuantizedOperands":
        """For inputs of this dtype, which `rows` holds in FP8 if they are quantised too."""
        lists = packed.PackedArguments.of(weights)
        of_weights = (lists.row_scales, lists.group_scales, lists.zeros)
        factors = Factors(
            rows.scales if rows else None, *(pad_slices(own) if own else None for own in of_weights)
        )
        table = weights[0].table
        assembly = ptx.widen_nibbles(table, dtype) if dtype.itemsize == 2 else ""
        encoding = Encoding(lists.group_size, table, assembly, promotes_fp8_sums(dtype))
        return cls(factors, encoding)

    @property
    def arguments(self) -> dict[str, object]:
        return {"factors": self.factors, "ENCODING": self.encoding}


DENSE: Final = QuantizedOperands()


def codes_block(config: LinearConfig, weight: Tensor) -> list[int]:
    """The shape of what one step of a GEMM reads of a weight, or of its codes."""
    return [config.block_n, config.block_k // 4 if weight.dtype == torch.int16 else config.block_k]


def as_bytes(codes: Tensor) -> Tensor:
    """Codes that are to be widened, in a type that Triton has on every GPU."""
    return codes.view(torch.uint8) if codes.dtype == FP8 else codes


@triton.jit
def code_columns(k: tl.tensor, codes_dtype: tl.constexpr) -> tl.tensor:
    """From a number of inputs to the columns of codes that hold them."""
    if codes_dtype == tl.int16:
        columns = (k + packed.STRIPE - 1) // packed.STRIPE * (packed.STRIPE // 4)
    else:
        columns = k
    return columns


@triton.jit
def load_group_factors(
    factors: tl.tuple, rows: WeightRows, groups: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Scales or zeros, for `groups` and `rows.n` broadcast together. Past the weight they are 0."""
    num_groups = tl.cdiv(rows.inputs, GROUP_SIZE)
    offsets = (rows.expert * num_groups + groups) * rows.outputs + rows.n
    mask = (groups < num_groups) & (rows.n < rows.outputs)
    return tl.load(pick(rows.slice_id, factors) + offsets, mask, 0.0)


@triton.jit
def _for_each_input(of_groups: tl.tensor, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """From [rows, groups] to [rows, inputs]."""
    ROWS: tl.constexpr = of_groups.shape[0]
    GROUPS: tl.constexpr = of_groups.shape[1]
    repeated = of_groups[:, :, None].broadcast_to(ROWS, GROUPS, GROUP_SIZE)
    return repeated.reshape(ROWS, GROUPS * GROUP_SIZE)


@triton.jit
def _in_order(nibbles: tl.tuple) -> tl.tensor:
    """From what each nibble of the words [rows, words] gives to [rows, inputs]: see `pack_codes`.

    No value moves between threads.
    """
    ROWS: tl.constexpr = nibbles[0].shape[0]
    WORDS: tl.constexpr = nibbles[0].shape[1]
    joined = tl.join(tl.join(nibbles[0], nibbles[2]), tl.join(nibbles[1], nibbles[3]))
    by_stripe = joined.reshape(ROWS, WORDS // 32, 32, 4)
    return by_stripe.permute(0, 1, 3, 2).reshape(ROWS, 4 * WORDS)


@triton.jit
def _levels(words: tl.tensor, DTYPE: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """Each 4-bit code's entry in the table or, without one, the code plus `ptx.bias(DTYPE)`."""
    if ptx.can_widen_to(DTYPE):
        nibbles = tl.inline_asm_elementwise(
            ENCODING.ptx, "=r,=r,=r,=r,r", [words],
            dtype=(tl.int16, tl.int16, tl.int16, tl.int16), is_pure=True, pack=2,
        )  # fmt: skip
        levels = _in_order(nibbles).to(DTYPE, bitcast=True)
    else:
        codes = _in_order((words, words >> 4, words >> 8, words >> 12)) & 15
        if _has_table(ENCODING):
            levels = tl.zeros(codes.shape, tl.float32)
            for code in tl.static_range(16):
                levels = tl.where(codes == code, _level(ENCODING, code), levels)
        else:
            levels = codes.to(tl.float32) + ptx.bias(DTYPE)
    return levels


@triton.constexpr_function
def _has_table(encoding: Encoding) -> bool:
    return bool(encoding.table)


@triton.constexpr_function
def _level(encoding: Encoding, code: int) -> float:
    return encoding.table[code]


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in a's type, which PTX does for two 16-bit numbers at once."""
    if ptx.can_widen_to(a.dtype):
        operands = [a, tl.cast(b, a.dtype), tl.cast(c, a.dtype)]
        result = tl.inline_asm_elementwise(
            ptx.fma(a.dtype), "=r,r,r,r", operands, dtype=a.dtype, is_pure=True, pack=2
        )
    else:
        result = a * b + c
    return result


@triton.jit
def widen(
    codes: tl.tensor,
    k0: tl.tensor,
    rows: WeightRows,
    factors: Factors,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """The values, but for their row scales, of a block of codes that starts at input k0.

    `rows.n` is a column, and so is k0 if it differs by row.
    """
    GROUP_SIZE: tl.constexpr = ENCODING.group_size
    if codes.dtype == tl.int16:
        values = _levels(codes, DTYPE, ENCODING)
    else:
        # Its scales may be too small for float16, from which bfloat16 is slow to reach anyway.
        values = widen_e4m3(codes, tl.float16).to(tl.float32)
    if factors.group_scales is not None:
        groups = k0 // GROUP_SIZE + tl.arange(0, values.shape[1] // GROUP_SIZE)[None, :]
        if factors.zeros is not None:
            zeros = load_group_factors(factors.zeros, rows, groups, GROUP_SIZE)
            offsets = (-ptx.bias(DTYPE) - zeros.to(tl.float32)).to(values.dtype)
            values = _fma(values, 1.0, _for_each_input(offsets, GROUP_SIZE))
        elif codes.dtype == tl.int16 and not _has_table(ENCODING):
            values = _fma(values, 1.0, -ptx.bias(DTYPE) - packed.DEFAULT_ZERO)
        scales = load_group_factors(factors.group_scales, rows, groups, GROUP_SIZE)
        values = _fma(values, _for_each_input(scales.to(values.dtype), GROUP_SIZE), 0.0)
    return values.to(DTYPE)


@triton.jit
def load_row_scales(factors: Factors, rows: WeightRows) -> tl.tensor:
    """The scale of each of `rows.n`, or 1 if the weights have none."""
    if factors.row_scales is None:
        scales = 1.0
    else:
        offsets = rows.expert * rows.outputs + rows.n
        scales = tl.load(pick(rows.slice_id, factors.row_scales) + offsets, rows.n < rows.outputs)
    return scales


@triton.jit
def dequantize_kernel(
    values: tl.tensor,
    codes: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    factors: Factors,
    ENCODING: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Write one block of a weight's values. The grid is (inputs, outputs, experts), in blocks."""
    if DEPENDENT:
        tl.extra.cuda.gdc_launch_dependents()
    DTYPE: tl.constexpr = values.dtype.element_ty
    CODES: tl.constexpr = codes.dtype.element_ty
    k0, expert = tl.program_id(0) * BLOCK_K, tl.program_id(2)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    row = (expert * outputs + n).to(tl.int64)
    width = code_columns(inputs, CODES)
    columns = code_columns(k0, CODES) + tl.arange(0, block_columns(BLOCK_K, CODES))[None, :]
    block = tl.load(codes + row * width + columns, (n < outputs) & (columns < width), 0)
    rows = WeightRows(0, expert, n, outputs, inputs)
    result = widen(block, k0, rows, factors, DTYPE, ENCODING)
    if factors.row_scales is not None:
        result = (result * load_row_scales(factors, rows)).to(DTYPE)
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
    k = k0 + tl.arange(0, BLOCK_K)[None, :]
    tl.store(values + row * inputs + k, result, (n < outputs) & (k < inputs))


@triton.constexpr_function
def block_columns(inputs: int, codes_dtype: tl.dtype) -> int:
    """`code_columns` for a block's shape, which is whole stripes."""
    return inputs // 4 if codes_dtype == tl.int16 else inputs


def dequantize(weight: Packed[Tensor], inputs: int, dtype: torch.dtype) -> Tensor:
    """The GPU path of the op `dequantize`."""
    gpu = Gpu.of(weight.codes.device)
    *experts, outputs, _ = weight.codes.shape
    values = weight.codes.new_empty(*experts, outputs, inputs, dtype=dtype)
    grid = (triton.cdiv(inputs, _BLOCK_K), triton.cdiv(outputs, _BLOCK_N), *experts)
    launch(
        dequantize_kernel, grid, gpu, values, as_bytes(weight.codes), outputs, inputs,
        **QuantizedOperands.of([weight], dtype).arguments, BLOCK_N=_BLOCK_N, BLOCK_K=_BLOCK_K,
    )  # fmt: skip
    return values
