"""Decides which parameters the ranks divide, and makes their modules combine the results."""

import functools
import re
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..api.config import EngineConfig
from ..errors import ConfigError
from ..model.hf.causal_lm import PreTrainedModel
from ..model.hf.experts import Experts, has_output_norm, is_experts, projection_names
from ..model.loader import Sharding
from ..model.shard import FirstRankOnly, Shard, ShardRule
from ..ops.collectives import all_reduce, take_shard
from .inner_features import mixes_inner_features

_ALIGNMENT = 8
"""Our kernels are at their best with widths that are multiples of this."""


class _Style(NamedTuple):
    """How a linear is divided."""

    is_row_parallel: bool
    """Whether its inputs are divided, or else its outputs."""
    is_whole_outside: bool = False
    """Whether the code around the linear sees all of the side that is divided."""
    num_packed: int = 1
    """Linears whose outputs it holds end to end, each of which is divided."""


_COLUMN_GATHERED = _Style(is_row_parallel=False, is_whole_outside=True)
_ROW_FROM_WHOLE = _Style(is_row_parallel=True, is_whole_outside=True)
_STYLES = {
    "colwise": _Style(is_row_parallel=False),
    "packed_colwise": _Style(is_row_parallel=False, num_packed=2),
    "rowwise": _Style(is_row_parallel=True),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), _COLUMN_GATHERED),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), _ROW_FROM_WHOLE),
}
_REPLICATED = ("replicated_with_grad_allreduce", "embedding_rowwise", "mla_kv_a_proj")


def sharding_for(config: EngineConfig, rank: int) -> Sharding:
    """What tells the loader to load this rank's part of the model."""

    def divide(model: PreTrainedModel) -> dict[str, ShardRule]:
        try:
            return _divide(model, config.tensor_parallel_size)
        except ConfigError as error:
            refusal = f"{config.model!r} cannot be split over {config.tensor_parallel_size} ranks"
            raise ConfigError(f"{refusal}: {error}", "tensor_parallel_size") from None

    return Sharding(rank, config.tensor_parallel_size, divide)


def _divide(model: PreTrainedModel, num_ranks: int) -> dict[str, ShardRule]:
    """Linears go by the model's own plan; the head and the experts go by ours."""
    plan = {
        re.escape(pattern).replace(r"\*", r"\d+"): style for pattern, style in model.tp_plan.items()
    }

    def style_of(name: str) -> str | None:
        style = next((s for pattern, s in plan.items() if re.fullmatch(pattern, name)), None)
        return None if style in _REPLICATED else style

    needs_whole_features = functools.cache(mixes_inner_features)
    rules: dict[str, ShardRule] = {}
    for name, module in model.named_modules():
        parameters = [own for own, _ in module.named_parameters(recurse=False)]
        styles = map(style_of, (name, *(f"{name}.{own}" for own in parameters)))
        if is_experts(module):
            own_rules = _divide_experts(name, module, num_ranks)
        elif module is model.get_output_embeddings():
            own_rules = _divide_linear(model, name, _COLUMN_GATHERED, num_ranks)
        elif not (style := next(filter(None, styles), None)):
            continue
        elif style in _STYLES and isinstance(module, nn.Linear):
            chosen = _STYLES[style]
            if needs_whole_features(model.get_submodule(name.rpartition(".")[0])):
                chosen = _ROW_FROM_WHOLE if chosen.is_row_parallel else _COLUMN_GATHERED
            own_rules = _divide_linear(model, name, chosen, num_ranks)
        else:
            raise ConfigError(f"its plan gives {name} the style {style!r}, which is not supported")
        rules |= {f"{name}.{own}": rule for own, rule in own_rules.items() if own in parameters}
    return rules


def _divide_linear(
    model: PreTrainedModel, name: str, style: _Style, num_ranks: int
) -> dict[str, ShardRule]:
    module = model.get_submodule(name)
    out_features, in_features = module.get_parameter("weight").shape
    if style.is_row_parallel:
        shard = _evenly(-1, in_features, num_ranks, f"inputs of {name}")
        if style.is_whole_outside:
            module.register_forward_pre_hook(functools.partial(_take_input_shard, shard.size))
        module.register_forward_hook(_all_reduce_output)
        return {"weight": shard, "bias": FirstRankOnly()}
    if style.is_whole_outside:
        size = -(-out_features // (num_ranks * _ALIGNMENT)) * _ALIGNMENT
        shard = Shard(-2, out_features, min(size, out_features))
        module.register_forward_hook(functools.partial(_all_gather_output, num_ranks, out_features))
    else:
        shard = _column_shard(model, name, out_features // style.num_packed, num_ranks)
    return {"weight": shard, "bias": shard._replace(dim=-1)}


def _column_shard(model: PreTrainedModel, name: str, out_features: int, num_ranks: int) -> Shard:
    """Divide a linear's outputs: between heads if it is attention's, and otherwise evenly."""
    parent = model.get_submodule(name.rpartition(".")[0])
    head_size = getattr(parent, "head_dim", None) or getattr(parent, "head_size", None)
    if head_size or hasattr(parent, "v_head_dim"):
        _evenly(-2, model.config.num_attention_heads, num_ranks, "attention heads")
    if not head_size:
        return _evenly(-2, out_features, num_ranks, f"outputs of {name}")
    num_heads = out_features // head_size
    if num_heads < num_ranks and num_ranks % num_heads == 0:
        return Shard(-2, out_features, head_size, num_copies=num_ranks // num_heads)
    own_heads = _evenly(-2, num_heads, num_ranks, f"heads of {name}").size
    return Shard(-2, out_features, own_heads * head_size)


def _divide_experts(name: str, experts: Experts, num_ranks: int) -> dict[str, ShardRule]:
    """Every rank has a part of every expert, so they all have the same work."""
    if has_output_norm(experts):  # which needs each expert's whole output
        return {}
    outputs_dim, inputs_dim = (-1, -2) if experts.is_transposed else (-2, -1)
    inner_features = experts.down_proj.shape[inputs_dim]
    down = _evenly(inputs_dim, inner_features, num_ranks, f"inner features of {name}")
    num_interleaved = 2 if experts.has_gate and not experts.is_concatenated else 1
    up = Shard(outputs_dim, down.length * num_interleaved, down.size * num_interleaved)
    assert isinstance(experts, nn.Module)
    experts.register_forward_hook(_all_reduce_output)
    names = projection_names(experts)
    return {
        names.up: up,
        f"{names.up}_bias": up._replace(dim=-1),
        names.down: down,
        f"{names.down}_bias": FirstRankOnly(),
    }


def _evenly(dim: int, length: int, num_ranks: int, what: str) -> Shard:
    if length % num_ranks:
        raise ConfigError(f"the {length} {what} do not divide by {num_ranks}")
    return Shard(dim, length, length // num_ranks)


def _take_input_shard(size: int, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    shard: Tensor = take_shard(*args, size)
    return shard


def _all_reduce_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
    total: Tensor = all_reduce(output)
    return total


def _all_gather_output(
    num_ranks: int, out_features: int, _: nn.Module, __: object, output: Tensor
) -> Tensor:
    whole: Tensor = torch.ops.compiled_lora.all_gather.default(output, num_ranks, out_features)
    return whole
