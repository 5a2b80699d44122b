"""An EAGLE-3 head as a transformers model, so that it is probed and compiled like any other."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama


class _Layer(llama.LlamaDecoderLayer):
    """Attends over each token's embedding and features side by side, and adds to the features."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config, 0)
        self.hidden_norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self._norm_before_residual = config.norm_before_residual
        for name in ("q_proj", "k_proj", "v_proj"):
            out_features = getattr(self.self_attn, name).out_features
            wider = nn.Linear(2 * config.hidden_size, out_features, bias=config.attention_bias)
            setattr(self.self_attn, name, wider)

    def forward(self, embeddings: Tensor, features: Tensor | None = None, **options: Any) -> Tensor:
        features = embeddings if features is None else features  # as when it is probed
        normed = self.hidden_norm(features)
        both = torch.cat([self.input_layernorm(embeddings), normed], dim=-1)
        attended, _ = self.self_attn(both, **options)
        x = (normed if self._norm_before_residual else features) + attended
        y: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return y


class _NormedHead(nn.Linear):
    """The last norm and the logits. The next draft takes the hidden state from before that norm."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config.hidden_size, config.draft_vocab_size, bias=False)
        self.norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(self.norm(input), self.weight)


class Eagle3ForCausalLM(llama.LlamaForCausalLM):
    """One Llama layer over the target's features, with a smaller vocabulary of its own."""

    _tied_weights_keys = {}  # noqa: RUF012
    # The same mapping as d2t, as a mask over the target's vocabulary.
    _keys_to_ignore_on_load_unexpected = ["^t2d$"]  # noqa: RUF012

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.model.layers = nn.ModuleList([_Layer(config)])
        self.model.norm = nn.Identity()
        self.lm_head = _NormedHead(config)
        aux_features = len(config.aux_layers) * config.target_hidden_size
        self.fc = nn.Linear(aux_features, config.hidden_size, bias=False)
        # Draft token i is the target's token i + d2t[i].
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int64))
        self.post_init()  # type: ignore[no-untyped-call]
