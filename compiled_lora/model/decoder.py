"""A causal language model as two functions of tensors: the body and the head."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ..ops.layout import PAGE_SIZE
from .attention import PagedAttention
from .lora import ApplyLoRA, OwnWeights, SwapHead
from .probe import observe
from .sites import find_targets
from .support import TOKENS, attention_layers

_CACHES = ("paged_keys", "paged_values")


class _BodyOutput(BaseModelOutputWithPastAndCrossAttentions):
    router_logits = None


class _FinishedBody(nn.Module):
    """Stands in for the body, so that the model's own code computes and transforms the logits."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        if hasattr(body, "decoder"):  # some heads call this, not the body that wraps it
            self.decoder = _FinishedBody(nn.Module())

    def forward(self, *_: object, inputs_embeds: Any, **__: object) -> object:
        return _BodyOutput(last_hidden_state=inputs_embeds)


class Decoder:
    """Rows of many requests run as one sequence, and only attention tells them apart."""

    def __init__(self, model: Any, *, lora: bool, taps: Sequence[int] = ()) -> None:
        """`taps` numbers the layers, in order, whose inputs `body` also gives."""
        self.model, self.taps = model, tuple(taps)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.vocab_size: int = model.config.vocab_size
        self._headless = copy.copy(model)
        self._headless._modules = {
            name: _FinishedBody(module) if module is model.base_model else module
            for name, module in model._modules.items()
        }
        try:
            short, long = observe(model, TOKENS, [0, 1]), observe(model, [3, 4, 5], [0, 1, 2])
            self._attention = attention_layers(model, short)
            self._logits(short.hidden)
        except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
            raise ValueError(f"{type(model).__name__} cannot be served: {error}") from error
        for layer in self._attention:
            layer.module.paged_window = layer.window  # type: ignore[assignment]
        self.targets = find_targets(model, short, long, lora=lora)
        self.routing = long.routing
        self.layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self.width: int = self.targets.head.weight.shape[1]
        if taps and len(self.layers) != model.config.num_hidden_layers:
            raise ValueError(f"the hidden states of {type(model).__name__}'s layers cannot be read")
        for index, module in enumerate(self.layers if taps else ()):
            module.register_forward_pre_hook(_tap(self.taps.count(index)), with_kwargs=True)
        self._pool = torch.empty(0)
        self._adapted: dict[str, Any] = {}

    @property
    def page_bytes(self) -> int:
        width = sum(layer.kv_heads * layer.head_dim for layer in self._attention)
        return 2 * PAGE_SIZE * width * self.dtype.itemsize

    def allocate_cache(self, pages: int) -> None:
        for module, kv_heads, head_dim, _ in self._attention:
            for name in _CACHES:
                shape = (pages * PAGE_SIZE, kv_heads, head_dim)
                cache = torch.empty(shape, dtype=self.dtype, device=self.device)
                module.register_buffer(name, cache, persistent=False)

    def attach_pool(self, pool: Tensor, table: Tensor) -> None:
        """Column i of the table is for site i."""
        self._pool, self._adapted = pool, {}
        for site, tiles in zip(self.targets.sites, table.unbind(1), strict=True):
            weight = self.model.get_parameter(site.name)
            weight = self._adapted[site.name] = getattr(weight, "as_rows", weight)
            weight.lora_tiles = (*weight.lora_tiles, tiles) if site.first_row else (tiles,)
        if self.targets.sites:
            self.targets.embedding.weight.embeds_tokens = True  # type: ignore[attr-defined]

    def state(self) -> dict[str, Tensor]:
        """Every tensor that `body` and `head` read besides their arguments, by a stable name."""
        state = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
        state |= {f"{k}.as_rows": v.as_rows for k, v in state.items() if hasattr(v, "as_rows")}
        for prefix, module in self.model.named_modules():
            state |= {f"{prefix}.{k}": v for k, v in vars(module).items() if isinstance(v, Tensor)}
        for name, weight in self._adapted.items():
            state |= {f"{name}.lora_tiles{i}": tiles for i, tiles in enumerate(weight.lora_tiles)}
        return {**state, "lora_pool": self._pool}

    @staticmethod
    def is_resizable(name: str) -> bool:
        """Whether this tensor of `state` has a length that depends on the free memory."""
        return name.endswith((*_CACHES, "lora_pool"))

    def body(
        self,
        token_ids: Tensor,
        sampled: Tensor,
        positions: Tensor,
        slots: Tensor,
        pages: Tensor,
        decodes: Tensor,
        prefills: Tensor,
        spans: Tensor,
        scales: Tensor,
        is_embedded: Tensor,
        embeddings: Tensor,
        norm_tiles: Tensor,
    ) -> Tensor:
        """Each row's final hidden state, then its taps. Writes its key and value to the cache."""
        tapped: list[Tensor] = []
        options = {"tapped": tapped} if self.taps else {}
        with ApplyLoRA(self._pool, spans, scales, OwnWeights(is_embedded, embeddings, norm_tiles)):
            attend = PagedAttention(slots, pages, decodes, prefills)
            hidden = self._run_layers(token_ids, sampled, positions, attend, **options)
        return torch.cat([hidden, *tapped], dim=-1)[0] if self.taps else hidden[0]

    def head(self, hidden: Tensor, spans: Tensor, scales: Tensor) -> Tensor:
        """Logits. `spans` is for these rows, which need not be all of the step's."""
        with ApplyLoRA(self._pool, spans, scales):
            return self._logits(hidden)

    def head_with(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The logits that these rows of a head would give."""
        with SwapHead(self.targets.head.weight, weight, bias):
            return self._logits(hidden)

    def _run_layers(
        self,
        token_ids: Tensor,
        sampled: Tensor,
        positions: Tensor,
        attend: PagedAttention,
        **options: Any,
    ) -> Tensor:
        """Hidden states as [1, rows, width]. The model hands `options` down to its layers."""
        hidden: Tensor = self.model.base_model(
            input_ids=resolve_tokens(token_ids, sampled)[None],
            position_ids=positions.long()[None],
            use_cache=False,
            attend=attend,
            **options,
        )[0]
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._headless.forward(inputs_embeds=hidden[None]).logits
        return logits[0]


def _tap(times: int) -> Any:
    """A layer's hook, which takes the list that `body` hands down out of the layer's arguments."""

    def hook(_: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        options["tapped"].extend([args[0]] * times)
        return args, {name: value for name, value in options.items() if name != "tapped"}

    return hook


def resolve_tokens(token_ids: Tensor, sampled: Tensor) -> Tensor:
    """Replace each placeholder -1 - i with the previous step's sample i."""
    token_ids = token_ids.long()
    return torch.where(token_ids < 0, sampled[(-1 - token_ids).clamp(min=0)], token_ids)
