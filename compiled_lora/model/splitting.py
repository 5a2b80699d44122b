"""Decides which parameters the ranks divide, and makes their modules join the results."""

import re
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ..ops.collectives import all_reduce, take_shard
from ..split import Addend, Split
from .experts import is_experts, weight_names

Splits: TypeAlias = dict[str, Split | Addend]
"""By the parameter's name. The others are replicated."""

_ALIGNMENT = 8
"""Our kernels are at their best with widths that are multiples of this."""


class _Style(NamedTuple):
    splits_inputs: bool
    whole_outside: bool = False
    """Whether the code around the linear sees all of the side that is split."""
    halves: int = 1


_STYLES = {
    "colwise": _Style(False),
    "packed_colwise": _Style(False, halves=2),
    "rowwise": _Style(True),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), _Style(False, True)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), _Style(True, True)),
}
_REPLICATED = ("replicated_with_grad_allreduce", "embedding_rowwise")


def split_modules(model: Any, ranks: int) -> Splits:
    """Linears go by the model's own plan; the head and the experts go by ours."""
    splits: Splits = {}
    plan = {re.escape(k).replace(r"\*", r"\d+"): style for k, style in model.tp_plan.items()}

    def style_of(name: str) -> str | None:
        style = next((s for pattern, s in plan.items() if re.fullmatch(pattern, name)), None)
        return None if style in _REPLICATED else style

    for name, module in model.named_modules():
        own: Iterator[tuple[str, Split | Addend]]
        parameters = [f"{name}.{each}" for each, _ in module.named_parameters(recurse=False)]
        if is_experts(module):
            own = _split_experts(module, name, ranks)
        elif module is model.get_output_embeddings():
            own = _split_linear(model, name, _STYLES["colwise_gather_output"], ranks)
        elif not (style := next(filter(None, map(style_of, (name, *parameters))), None)):
            continue
        elif style in _STYLES and isinstance(module, nn.Linear):
            own = _split_linear(model, name, _STYLES[style], ranks)
        else:
            raise ValueError(f"its plan gives {name} the style {style!r}, which is not supported")
        splits |= {f"{name}.{k}": split for k, split in own if getattr(module, k, None) is not None}
    return splits


def _split_linear(
    model: Any, name: str, style: _Style, ranks: int
) -> Iterator[tuple[str, Split | Addend]]:
    module = model.get_submodule(name)
    outputs, inputs = module.weight.shape
    if style.splits_inputs:
        split = _evenly(-1, inputs, ranks, f"inputs of {name}")
    elif style.whole_outside:
        size = min(-(-outputs // (ranks * _ALIGNMENT)) * _ALIGNMENT, outputs)
        split = Split(-2, outputs, size)
    else:
        split = _split_outputs(model, name, outputs // style.halves, ranks)
    yield "weight", split
    yield "bias", Addend() if style.splits_inputs else split._replace(dim=-1)

    module.takes = split.size if style.splits_inputs and style.whole_outside else 0
    module.sums = style.splits_inputs
    module.joins = (ranks, outputs) if style.whole_outside and not style.splits_inputs else ()
    module.forward = MethodType(_forward_share, module)


def _split_outputs(model: Any, name: str, outputs: int, ranks: int) -> Split:
    """Attention's are split between heads."""
    parent = model.get_submodule(name.rpartition(".")[0])
    if not (head := getattr(parent, "head_dim", None) or getattr(parent, "head_size", None)):
        return _evenly(-2, outputs, ranks, f"outputs of {name}")
    _evenly(-2, model.config.num_attention_heads, ranks, "attention heads")
    if (heads := outputs // head) < ranks and ranks % heads == 0:
        return Split(-2, outputs, head, copies=ranks // heads)
    return Split(-2, outputs, head * _evenly(-2, heads, ranks, f"heads of {name}").size)


def _split_experts(module: Any, name: str, ranks: int) -> Iterator[tuple[str, Split | Addend]]:
    """Every rank has a part of every expert, so they all have the same work."""
    first, second = weight_names(module)
    outputs, inputs = (-1, -2) if module.is_transposed else (-2, -1)
    inner = _evenly(inputs, module.down_proj.shape[inputs], ranks, f"inner features of {name}")
    interleaved = 2 if module.has_gate and not module.is_concatenated else 1
    up = Split(outputs, inner.length * interleaved, inner.size * interleaved)
    yield from ((first, up), (f"{first}_bias", up._replace(dim=-1)))
    yield from ((second, inner), (f"{second}_bias", Addend()))
    module.sums = True


def _evenly(dim: int, length: int, ranks: int, what: str) -> Split:
    if length % ranks:
        raise ValueError(f"the {length} {what} do not divide by {ranks}")
    return Split(dim, length, length // ranks)


def _forward_share(module: Any, x: Tensor) -> Tensor:
    y: Tensor = type(module).forward(module, take_shard(x, module.takes) if module.takes else x)
    if module.joins:
        y = torch.ops.compiled_lora.all_gather.default(y, *module.joins)
    return all_reduce(y) if module.sums else y
