"""Finds the weights that adapters may change."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..spec import Site, SiteKind
from .experts import Experts, is_experts, projection_names
from .observe import Observation


def find_sites(model: PreTrainedModel, short: Observation, long: Observation) -> tuple[Site, ...]:
    """Every site, with the head last. Runs of two lengths show where each module has its tokens."""
    head = model.get_output_embeddings()
    # Adapters go by the weight, so they could not tell apart the layers that share one.
    num_owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    sites: list[Site] = []
    for name, module in model.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if is_experts(module):
            sites += _expert_sites(name, module)
        elif weight is None or module is head or num_owners[weight] > 1:
            continue
        elif call := long.linears.get(weight):
            # PEFT adapts a module's call, so it has no effect on a weight that is read directly.
            is_bypassed = isinstance(module, nn.Linear) and module not in long.input_shapes
            is_by_token = call.num_rows == len(long.hidden_states)
            if is_by_token and not is_bypassed:
                sites.append(_linear_site(name, module, is_transposed=call.is_transposed))
        elif weight.dim() == 1 and module in long.input_shapes:
            sites += _norm_sites(name, module, short, long)
    return (*sites, _linear_site(_name_of(head, model), head, is_transposed=False))


def embedding_site(model: PreTrainedModel) -> Site:
    """The table in which the model looks its tokens up."""
    module = model.get_input_embeddings()
    num_tokens, width = module.get_parameter("weight").shape
    return Site(f"{_name_of(module, model)}.weight", SiteKind.EMBEDDING, num_tokens, width)


def _name_of(module: nn.Module, model: nn.Module) -> str:
    return next(str(name) for name, other in model.named_modules() if other is module)


def _features(weight: Tensor, is_transposed: bool) -> tuple[int, int]:
    """A GEMM's outputs and inputs."""
    *_, rows, columns = weight.shape
    return (columns, rows) if is_transposed else (rows, columns)


def _linear_site(name: str, module: nn.Module, *, is_transposed: bool) -> Site:
    own = dict(module.named_parameters(recurse=False))
    out_features, in_features = _features(own["weight"], is_transposed)
    return Site(
        name=f"{name}.weight",
        kind=SiteKind.LINEAR,
        out_features=out_features,
        in_features=in_features,
        bias_name=f"{name}.bias" if "bias" in own else None,
        is_transposed=is_transposed,
    )


def _expert_sites(name: str, experts: Experts) -> Iterator[Site]:
    for own in projection_names(experts):
        weight = getattr(experts, own)
        out_features, in_features = _features(weight, experts.is_transposed)
        # Adapters from before transformers 5 have a tensor for each half.
        num_halves = 2 if own == "gate_up_proj" and experts.is_concatenated else 1
        for first_output in range(0, out_features, out_features // num_halves):
            yield Site(
                name=f"{name}.{own}",
                kind=SiteKind.EXPERTS,
                out_features=out_features // num_halves,
                in_features=in_features,
                num_experts=len(weight),
                first_output=first_output,
                bias_name=f"{name}.{own}_bias" if experts.has_bias else None,
                is_transposed=experts.is_transposed,
            )


def _norm_sites(
    name: str, norm: nn.Module, short: Observation, long: Observation
) -> Iterator[Site]:
    """A norm's vectors, if exactly one axis of its input counts the tokens."""
    short_shape, shape = short.input_shapes[norm], long.input_shapes[norm]
    changed = [old != new for old, new in zip(short_shape, shape, strict=True)]
    if changed.count(True) != 1:
        return
    axis = changed.index(True)
    rows_per_token, remainder = divmod(shape[axis], len(long.hidden_states))
    if remainder or short_shape[axis] != rows_per_token * len(short.hidden_states):
        return
    leading = [-1 if is_tokens else 1 for is_tokens in changed[:-1]]
    for own, vector in norm.named_parameters(recurse=False):
        if vector.shape == shape[-1:]:
            yield Site(
                f"{name}.{own}",
                SiteKind.NORM,
                len(vector),
                broadcast_shape=(*leading, len(vector)),
                rows_per_token=rows_per_token,
            )
