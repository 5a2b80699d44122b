"""An EAGLE-3 head: one Llama layer that drafts from the hidden states of three target layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from ..ops.layout import PAGE_SIZE
from .attention import PagedAttention
from .decoder import Decoder


class _Layer(llama.LlamaDecoderLayer):
    """Attends over each token's embedding and features side by side, and adds to the features."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, 0)
        self.hidden_norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self._norms_residual = config.norm_before_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            wider = nn.Linear(2 * config.hidden_size, outputs, bias=config.attention_bias)
            setattr(self.self_attn, name, wider)

    def forward(self, embeddings: Tensor, features: Tensor | None = None, **options: Any) -> Tensor:
        """Only the probes at load give no features."""
        features = embeddings if features is None else features
        normed = self.hidden_norm(features)
        both = torch.cat([self.input_layernorm(embeddings), normed], dim=-1)
        x = (normed if self._norms_residual else features) + self.self_attn(both, **options)[0]
        y: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return y


class _NormedHead(nn.Linear):
    """The last norm is here, since the next draft takes the hidden state from before it."""

    def __init__(self, config: Any) -> None:
        super().__init__(config.hidden_size, config.draft_vocab_size, bias=False)
        self.norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(self.norm(input), self.weight)


class Eagle3(llama.LlamaForCausalLM):
    _tied_weights_keys = {}  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model.layers = nn.ModuleList([_Layer(config)])
        self.model.norm = nn.Identity()
        self.lm_head = _NormedHead(config)
        taps = len(config.tapped_layers) * config.target_hidden_size
        self.fc = nn.Linear(taps, config.hidden_size, bias=False)
        # Draft token i is the target's token i + d2t[i].
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int64))
        self.post_init()  # type: ignore[no-untyped-call]


class EagleDecoder(Decoder):
    """Keeps the target's features in pages too, so that it need not run until drafts are wanted."""

    features: Tensor

    @property
    def page_bytes(self) -> int:
        width: int = self.model.config.hidden_size
        return super().page_bytes + PAGE_SIZE * width * self.dtype.itemsize

    def allocate_cache(self, pages: int) -> None:
        super().allocate_cache(pages)
        shape = (pages * PAGE_SIZE, self.model.config.hidden_size)
        self.features = torch.empty(shape, dtype=self.dtype, device=self.device)

    def keep_features(self, slots: Tensor, taps: Tensor) -> None:
        self.features.index_put_((slots,), F.linear(taps, self.model.fc.weight))

    def target_tokens(self, tokens: Tensor) -> Tensor:
        offsets: Tensor = self.model.d2t
        return tokens + offsets[tokens]

    def body(  # type: ignore[override]
        self,
        token_ids: Tensor,
        sampled: Tensor,
        positions: Tensor,
        slots: Tensor,
        pages: Tensor,
        decodes: Tensor,
        prefills: Tensor,
        embeddings: Tensor,
        **_: Tensor,
    ) -> Tensor:
        """`embeddings` holds each row's features."""
        attend = PagedAttention(slots, pages, decodes, prefills)
        return self._run_layers(token_ids, sampled, positions, attend, features=embeddings[None])[0]
