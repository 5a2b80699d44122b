"""Routes the model's experts to `expert_linear`, through transformers' own interface."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..ops.collectives import all_reduce
from ..ops.experts import expert_routes
from .attention import IMPLEMENTATION


def is_experts(module: Any) -> bool:
    """`use_experts_implementation` gives its classes these."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    first, second = weight_names(module)
    routes = expert_routes(top_k_index.long(), module.down_proj.shape[0])

    def linear(x: Tensor, name: str) -> Any:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        weight = getattr(module, name)
        return torch.ops.compiled_lora.expert_linear.default(
            x, weight.as_rows if module.is_transposed else weight, bias, *routes, []
        )

    inner = linear(hidden_states, first)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    outputs: Tensor = linear(inner, second).unflatten(0, top_k_index.shape)
    total = (outputs.float() * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
    return all_reduce(total) if hasattr(module, "sums") else total


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
