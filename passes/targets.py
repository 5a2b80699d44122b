"""Our ops, as the nodes of a graph name them."""

import torch

from ..ops import experts, gate, lora, norm, quantized, rotary  # noqa: F401 (registers the ops)

_OPS = torch.ops.compiled_lora

LORA_SHRINK = _OPS.lora_shrink.default
LORA_EXPAND = _OPS.lora_expand.default
FUSED_LINEAR = _OPS.fused_linear.default
FUSED_SWIGLU = _OPS.fused_swiglu.default

QUANTIZE_ROWS = _OPS.quantize_rows.default
QUANTIZED_LINEAR = _OPS.quantized_linear.default
QUANTIZED_SWIGLU = _OPS.quantized_swiglu.default

GATE_GEMM = _OPS.gate_gemm.default
TOP_K = _OPS.top_k.default
ROUTE_TOP_K = _OPS.route_top_k.default
EXPERT_ROUTES = _OPS.expert_routes.default
EXPERT_LINEAR = _OPS.expert_linear.default
EXPERT_SWIGLU = _OPS.expert_swiglu.default

ADD_RMS_NORM = _OPS.add_rms_norm.default
ROTATE_AND_CACHE = _OPS.rotate_and_cache.default
QUANTIZE_KV = _OPS.quantize_kv.default
