"""Launches the kernels on quantised weights, with each setting in a card's tables."""

from unittest import mock

import torch

from compiled_lora.ops.kernels import lora, norm, quantize, quantized, tuning, widen
from compiled_lora.ops.layout import NormWeight
from tests.ops.cases import MANY_TILES
from tests.ops.quantized_cases import KINDS, quantized_case, quantized_experts_case, random_weight

LARGEST = ("fp8", "fp8 blocks", "fp8 weights in blocks", "int4 with zeros", "int4 in small groups")
"""Of each form, the kind that needs the most shared memory."""


def fused_rows(card, dtype, op, form):
    """A row for each of a form's settings that has our GEMM read the codes."""
    rows = (*tuning.table(card, dtype, op, form), *tuning.untuned(op, form))
    return list({row.adapted: row for row in rows if row.adapted.fused}.values())


def launch_each_quantized_setting(card, dtype, device, kinds=LARGEST, tokens=37, adapted=True):
    """Returns (actual, expected) pairs. With tensors on the CPU, it can only build the kernels."""
    options = {"dtype": dtype, "device": device}
    results = []
    for kind in map(KINDS.get, kinds):
        if kind.quantizes_inputs and not multiplies_fp8(card, dtype):
            continue
        case = quantized_case(kind, tokens, 4112, (400, 400, 208), MANY_TILES, **options)
        for row in fused_rows(card, dtype, "linear", kind.form):
            with mock.patch.object(lora, "choose_settings", return_value=row):
                ys = quantized.linear(*case.for_kernels(3, adapted))
            results += zip(ys, case.expected if adapted else case.plain, strict=True)
        for row in fused_rows(card, dtype, "swiglu", kind.form):
            with mock.patch.object(lora, "choose_settings", return_value=row):
                (y,) = quantized.swiglu(*case.for_kernels(2, adapted))
            results.append((y, case.swiglu(adapted)))
        experts = quantized_experts_case(kind, tokens, 272, outputs=(144, 144), **options)
        for row in fused_rows(card, dtype, "experts", kind.form) if adapted else ():
            with mock.patch.object(tuning, "table", return_value=[row]):
                results.append((quantized.expert_linear(*experts.for_kernels), experts.expected))
        weight, values = random_weight(kind, 100, 272, device=device)
        results.append((widen.dequantize(weight, 272, dtype), values))
    gate, up = torch.randn(2, tokens, 2880, **options)
    quantize.quantize_rows(gate)
    quantize.quantize_rows(gate, up)
    norm.add_rms_norm([gate, up], NormWeight(up[0]), 1e-6, 0.0, quantizes=True)
    return results


def multiplies_fp8(card, dtype):
    return dtype.itemsize == 2 and card.architecture not in ("sm_80", "gfx942")
