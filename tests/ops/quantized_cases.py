"""Random problems for the quantised ops, with float64 answers worked out from unpacked codes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from compiled_lora.model.formats.quantized import QuantizedWeight
from compiled_lora.ops import lora_reference
from compiled_lora.ops.layout import LoRA
from compiled_lora.ops.packed import FP8, PackedArguments
from compiled_lora.ops.quantized import round_rows
from tests.ops.cases import experts_case, linear_case

TABLE = [(-1) ** code * (code * 7 % 16 + 0.3) / 16 for code in range(16)]
"""Sixteen distinct levels in no order, so that a wrong lookup shows."""


class Kind(NamedTuple):
    """A way of quantising, and the form whose tables it takes."""

    form: str
    group_size: int | None
    scale_dtype: torch.dtype = torch.float32
    has_row_scales: bool = False
    has_zeros: bool = False
    table: list | None = None

    @property
    def quantizes_inputs(self):
        return self.form in ("fp8", "fp8_blocks")


KINDS = {
    "fp8": Kind("fp8", None, has_row_scales=True),
    "fp8 blocks": Kind("fp8_blocks", 128),
    "fp8 weights": Kind("widened_fp8", None, has_row_scales=True),
    "fp8 weights in blocks": Kind("widened_fp8", 64, torch.bfloat16),
    "int4": Kind("int4", 128, torch.bfloat16),
    "int4 with zeros": Kind("int4", 128, torch.float16, has_zeros=True),
    "int4 in small groups": Kind("any_4bit", 16, torch.float16, has_zeros=True),
    "nf4": Kind("any_4bit", 64, table=TABLE),
    "nvfp4": Kind("any_4bit", 16, torch.bfloat16, has_row_scales=True, table=TABLE),
}


def random_weight(kind, *shape, device="cpu"):
    """A `Packed` weight of about unit gain, and its values."""
    *rows, inputs = shape

    def factors(*size):
        return torch.rand(*size, device=device) + 0.5

    def nibbles(*size):
        return torch.randint(16, size, dtype=torch.uint8, device=device)

    is_fp8 = "fp8" in kind.form
    codes = (torch.randn(shape, device=device) * 80).clamp(-448, 448).to(FP8)
    codes = codes if is_fp8 else nibbles(*shape)
    values = codes.double()
    if kind.table:
        values = torch.tensor(kind.table, device=device).double()[codes.long()]
    gain = (1 / 80 if is_fp8 else 1 if kind.table else 1 / 5) * inputs**-0.5
    row_scales = group_scales = zeros = None
    if kind.group_size:
        group = torch.arange(inputs, device=device) // kind.group_size
        size = (*rows, -(-inputs // kind.group_size))
        group_scales = (factors(*size) * (1 if kind.has_row_scales else gain)).to(kind.scale_dtype)
        if not is_fp8 and not kind.table:
            zeros = nibbles(*size) if kind.has_zeros else None
            values -= zeros[..., group] if kind.has_zeros else 8
        values *= group_scales[..., group]
    if kind.has_row_scales:
        row_scales = factors(*rows) * gain
        values *= row_scales[..., None]
    if is_fp8:
        weight = QuantizedWeight.from_fp8(codes, row_scales, group_scales, kind.group_size or 128)
    else:
        weight = QuantizedWeight.from_4bit(
            codes, group_scales, kind.group_size, zeros, kind.table, row_scales
        )
    return weight.packed, values


def gemm_input(kind, x):
    """x in FP8 if this kind takes that, and the values that the weights then meet."""
    if not kind.quantizes_inputs:
        return None, x.double()
    rows = round_rows(x)
    return rows, rows.codes.double() * rows.scales[:, None]


@dataclass
class QuantizedCase:
    """The operands of a quantised linear, and each slice's output with and without adapters."""

    x: torch.Tensor
    rows: tuple | None
    weights: list
    biases: list
    lora: LoRA
    expected: list
    plain: list

    @property
    def scales(self):
        return self.lora.scales

    @property
    def arguments(self):
        """For the op."""
        weights = PackedArguments.of(self.weights)
        return (self.x, list(self.rows or ()), *weights, self.biases, *self.lora)

    def for_kernels(self, slices=3, adapted=True):
        lora = self.lora._replace(tile_tables=self.lora.tile_tables[:slices]) if adapted else None
        return self.x, self.rows, self.weights[:slices], self.biases[:slices], lora

    def swiglu(self, adapted=True):
        gate, up = (self.expected if adapted else self.plain)[:2]
        return F.silu(gate) * up


def quantized_case(kind, tokens, inputs=208, outputs=(72, 72, 40), *ranks, **options):
    """`linear_case`, with quantised weights."""
    case = linear_case(tokens, inputs, outputs, *ranks, **options)
    device = case.x.device
    weights, values = zip(
        *(random_weight(kind, size, inputs, device=device) for size in outputs), strict=True
    )
    rows, operand = gemm_input(kind, case.x)
    plain = [
        F.linear(operand, *pair) for pair in zip(values, map(_double, case.biases), strict=True)
    ]
    expected = [y.cpu().clone() for y in plain]
    pool = case.pool.double().cpu()
    tables = [table.cpu() for table in case.tile_tables]
    on_host = LoRA(tables, pool, pool, case.spans.cpu(), case.scales.cpu())
    lora_reference.add_lora(expected, case.x.double().cpu(), on_host)
    expected = [y.to(device) for y in expected]
    return QuantizedCase(case.x, rows, list(weights), case.biases, case.lora, expected, plain)


def _double(tensor):
    return tensor.double()


class QuantizedExpertsCase(NamedTuple):
    """The arguments of `quantized_expert_linear` and of its GPU path, and the expected output."""

    arguments: tuple
    for_kernels: tuple
    expected: torch.Tensor


def quantized_experts_case(kind, tokens, inputs=208, **options):
    """`experts_case`, with a quantised weight."""
    case = experts_case(tokens, inputs=inputs, **options)
    x, dense, bias, routes, lora = case.for_kernels()
    weight, values = random_weight(kind, *dense.shape, device=x.device)
    rows, operand = gemm_input(kind, x)
    expected = case.expected.clone()
    for expert, pairs in enumerate(routes.order.long().split(routes.offsets.diff().tolist())):
        own = pairs // (len(expected) // len(x))
        expected[pairs] += (
            operand[own] @ values[expert].T - x[own].double() @ dense[expert].double().T
        )
    arguments = (x, list(rows or ()), *PackedArguments.of([weight]), *case.arguments[2:])
    return QuantizedExpertsCase(arguments, (x, rows, weight, bias, routes, lora), expected)


def assert_rounded_to_fp8(rows, x):
    """Each row's largest value is FP8's, and no value is off by more than half a step."""
    codes, scales = rows
    x = x.flatten(0, -2).double()
    largest = x.abs().amax(1)
    torch.testing.assert_close(scales.double(), largest / 448, rtol=1e-6, atol=1e-11)
    error = (codes.double() * scales[:, None] - x).abs()
    assert (error <= 1.001 * torch.maximum(x.abs() / 16, scales[:, None] / 1024)).all()
