"""Lists the weights that may stay quantised, from a model's classes alone, before it has values."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..formats.methods import ModuleInfo
from . import internals
from .experts import is_experts, projection_names

_ROUTERS: Final = frozenset({"gate", "router", "shared_expert_gate"})
LINEAR_CLASSES: Final = frozenset({"Linear", "Module"})


class LinearWeight(NamedTuple):
    """The weight of a linear, or of one projection of all a layer's experts."""

    module: ModuleInfo
    """Experts go by the name that the first of them has in most checkpoints."""
    is_transposed: bool
    """Whether it is [..., inputs, outputs]."""
    is_plain: bool = False
    """Whether its module is exactly a Linear or a Conv1D, as quantisers look for."""
    is_router: bool = False
    is_kept_in_float32: bool = False


def find_linears(model: PreTrainedModel) -> dict[str, LinearWeight]:
    """By the parameter's name."""
    return dict(_linears(model))


def class_names(module: nn.Module) -> frozenset[str]:
    return frozenset(kind.__name__ for kind in type(module).__mro__)


def _linears(model: PreTrainedModel) -> Iterator[tuple[str, LinearWeight]]:
    head = model.get_output_embeddings()
    has_experts = any(map(is_experts, model.modules()))
    for name, module in model.named_modules(remove_duplicate=False):
        if is_experts(module):
            for own in projection_names(module):
                first = f"{name}.0.{own.removeprefix('gate_')}"
                info = ModuleInfo(first, LINEAR_CLASSES, is_expert=True)
                yield f"{name}.{own}", LinearWeight(info, module.is_transposed)
        elif isinstance(module, nn.Linear | Conv1D):
            weight = LinearWeight(
                ModuleInfo(name, class_names(module), is_head=module is head),
                is_transposed=isinstance(module, Conv1D),
                is_plain=type(module) is nn.Linear or isinstance(module, Conv1D),
                is_router=has_experts and not _ROUTERS.isdisjoint(name.split(".")),
                is_kept_in_float32=internals.is_kept_in_float32(model, f"{name}.weight"),
            )
            yield f"{name}.weight", weight
