"""Routes the model's experts to `expert_linear`, through transformers' own interface."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...ops.experts import expert_routes
from . import internals
from .attention import IMPLEMENTATION


class Experts(Protocol):
    """What transformers' experts interface promises of a module."""

    down_proj: Tensor
    act_fn: Callable[[Tensor], Tensor]
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    """Whether its weights are [experts, inputs, outputs]."""
    is_concatenated: bool
    """Whether the gate's outputs come before the up's, or else alternate with them."""


class ProjectionNames(NamedTuple):
    """The parameters of the experts' two linears. Each one's bias has `_bias` after its name."""

    up: str
    down: str = "down_proj"


def is_experts(module: nn.Module) -> TypeGuard[Experts]:
    return internals.uses_experts_interface(module)


def has_output_norm(experts: Experts) -> bool:
    """Whether each expert's output goes through a norm. Only newer releases have the field."""
    return getattr(experts, "has_post_expert_norm", False)


def projection_names(experts: Experts) -> ProjectionNames:
    return ProjectionNames("gate_up_proj" if experts.has_gate else "up_proj")


def _forward(
    experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Runs under `ApplyLoRA`, which gives the op each weight in its layout, and its tiles."""
    names = projection_names(experts)
    routes = expert_routes(top_k_index.long(), experts.down_proj.shape[0])

    def linear(x: Tensor, name: str) -> Tensor:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        y: Tensor = torch.ops.compiled_lora.expert_linear.default(
            x, getattr(experts, name), bias, *routes, []
        )
        return y

    inner = linear(hidden_states, names.up)
    inner = internals.apply_gate(experts, inner) if experts.has_gate else experts.act_fn(inner)
    outputs = linear(inner, names.down)
    if has_output_norm(experts):
        outputs = internals.apply_post_expert_norm(experts, outputs, top_k_index.flatten())
    by_token = torch.unflatten(outputs, 0, top_k_index.shape)
    return (by_token.float() * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
