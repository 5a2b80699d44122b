"""Makes a model's spec by running it, since configs say too little of what the code does."""

import functools

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import UnsupportedModelError
from ...kv_cache.spec import AttentionSpec, LayerSpec, RecurrentSpec, SharedAttentionSpec
from ..spec import ModelSpec
from .causal_lm import CausalLM
from .config import max_positions
from .observe import MaskRule, Observation, observe, rule_of, running_model_code
from .sites import embedding_site, find_sites
from .support import PROBE_TOKENS, check_behaviour, unusual_layers


def probe_model(model: PreTrainedModel) -> ModelSpec:
    """Run a few tokens through a loaded model. Raises UnsupportedModelError."""
    try:
        short = observe(model, PROBE_TOKENS, [0, 1])
        long = observe(model, [3, 4, 5], [0, 1, 2])
        check_behaviour(model, short)
        kv_cache = _kv_cache_specs(model, short)
        head = CausalLM(model)
        with running_model_code():
            head.logits(short.hidden_states)
    except UnsupportedModelError as error:
        message = f"{type(model).__name__} cannot be served: {error}"
        if kinds := unusual_layers(model.config):
            message += f"; it has {' and '.join(kinds)} layers"
        raise UnsupportedModelError(message) from error
    qkv = [t for call in short.attention_calls[:1] for t in (call.query, call.key, call.value)]
    return ModelSpec(
        vocab_size=model.config.vocab_size,
        num_layers=model.config.num_hidden_layers,
        max_positions=max_positions(model.config),
        kv_cache=kv_cache,
        sites=find_sites(model, short, long),
        embedding=embedding_site(model),
        qkv_widths=tuple(map(_width, qkv)),
        routings=tuple(sorted(long.routings)),
    )


def _width(heads: Tensor) -> int:
    _, num_heads, _, head_size = heads.shape
    return num_heads * head_size


def _kv_cache_specs(model: PreTrainedModel, seen: Observation) -> dict[str, LayerSpec]:
    names = {module: name for name, module in model.named_modules()}
    length = min(max_positions(model.config) or 2**17, 2**20)
    window_of = functools.cache(functools.partial(_sliding_window, length=length))
    specs: dict[str, LayerSpec] = {}
    owners: dict[tuple[int, int, int], str] = {}
    for call in seen.attention_calls:
        name = names[call.module]
        window = window_of(rule_of(call.mask))
        owner = owners.setdefault((id(call.key), id(call.value), window), name)
        if owner == name:
            _, num_kv_heads, _, key_size = call.key.shape
            sizes = (num_kv_heads, key_size, call.value.shape[-1])
            specs[name] = AttentionSpec(*sizes, sliding_window=window)
        else:
            specs[name] = SharedAttentionSpec(owner, sliding_window=window)
    return specs | {names[m]: RecurrentSpec(tuple(states)) for m, states in seen.states.items()}


def _sliding_window(rule: MaskRule, length: int) -> int:
    """A mask's window, or 0. Some models pass attention no window, though their mask has one."""
    keys = torch.arange(length)
    zero = torch.tensor(0)

    def visible_from(query: int) -> Tensor:
        with running_model_code():
            return rule(zero, zero, keys[query], keys)

    window = int(visible_from(length - 1).sum())
    for query in {0, 1, min(window, length - 1), length // 3, length - 2, length - 1}:
        if not torch.equal(visible_from(query), (keys <= query) & (keys > query - window)):
            raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
    return 0 if window == length else window
