"""An EAGLE-3 head in plain PyTorch, with the published tensor names: the tests' oracle."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from tests.models import VOCAB

WIDTH, HEADS, KV_HEADS, DIM, INNER, THETA = 64, 4, 2, 16, 256, 500.0
CONFIG = {
    "architectures": ["Eagle3LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": DIM,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": THETA,
    "tie_word_embeddings": True,  # as published, and untrue
    "vocab_size": VOCAB,
}


def group(**modules):
    return nn.ModuleDict(modules)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def norm():
    module = nn.RMSNorm(WIDTH, eps=1e-6)
    module.weight.data += torch.randn(WIDTH) * 0.1
    return module


def rotate(x):
    angles = torch.arange(x.shape[-2])[:, None] * THETA ** (-torch.arange(0, DIM, 2) / DIM)
    (low, high), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Head(nn.Module):
    def __init__(self, target, tokens, layers=(2, 4, 5), norms_residual=False):
        """`tokens` are the target's ids that it can draft, in order."""
        super().__init__()
        self.target, self.taps, self.norms_residual = [target], layers, norms_residual
        attention = group(
            q_proj=linear(2 * WIDTH, HEADS * DIM),
            k_proj=linear(2 * WIDTH, KV_HEADS * DIM),
            v_proj=linear(2 * WIDTH, KV_HEADS * DIM),
            o_proj=linear(HEADS * DIM, WIDTH),
        )
        mlp = group(
            gate_proj=linear(WIDTH, INNER),
            up_proj=linear(WIDTH, INNER),
            down_proj=linear(INNER, WIDTH),
        )
        norms = {n: norm() for n in ("hidden_norm", "input_layernorm", "post_attention_layernorm")}
        self.midlayer = group(self_attn=attention, mlp=mlp, **norms)
        self.fc, self.norm = linear(3 * WIDTH, WIDTH), norm()
        self.lm_head = linear(WIDTH, len(tokens))
        self.register_buffer("d2t", tokens - torch.arange(len(tokens)))
        self.register_buffer("t2d", torch.isin(torch.arange(VOCAB), tokens))

    def forward(self, features, next_tokens):
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        embeddings = self.target[0].get_input_embeddings()(next_tokens).detach()
        normed = layer.hidden_norm(features)
        x = torch.cat([layer.input_layernorm(embeddings), normed], -1)
        q, k, v = (
            attention[f"{n}_proj"](x).unflatten(-1, (-1, DIM)).transpose(1, 2) for n in "qkv"
        )
        seen = F.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = normed if self.norms_residual else features
        x = x + attention.o_proj(seen.transpose(1, 2).flatten(2))
        y = layer.post_attention_layernorm(x)
        return x + mlp.down_proj(F.silu(mlp.gate_proj(y)) * mlp.up_proj(y))

    def logits(self, hidden):
        return self.lm_head(self.norm(hidden))

    @torch.no_grad()
    def observe(self, tokens, target=None):
        output = (target or self.target[0])(input_ids=tokens, output_hidden_states=True)
        return torch.cat([output.hidden_states[i] for i in self.taps], -1), output.logits

    @torch.no_grad()
    def draft(self, tokens, count, target=None):
        features, tokens = self.fc(self.observe(torch.tensor([tokens[:-1]]), target)[0]), [*tokens]
        for _ in range(count):
            hidden = self(features, torch.tensor([tokens[1:]]))[:, -1:]
            own = self.logits(hidden).argmax()
            tokens.append(int(own + self.d2t[own]))
            features = torch.cat([features, hidden], 1)
        return tokens[-count:]

    def fit(self, texts, steps):
        """Learn the target's likeliest token after each next one."""
        taps, logits = self.observe(texts)
        wanted = logits[:, 1:, self.t2d].argmax(-1)
        optimiser = torch.optim.AdamW(self.parameters(), 1e-2)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 1e-2 * (1 - step / steps)
            rows = torch.randint(len(texts), (32,))
            hidden = self(self.fc(taps[rows, :-1]), texts[rows, 1:])
            optimiser.zero_grad()
            F.cross_entropy(self.logits(hidden).mT, wanted[rows]).backward()
            optimiser.step()
        return self

    def save(self, folder, tensors=lambda saved: saved, **changes):
        folder.mkdir()
        config = CONFIG | {"draft_vocab_size": len(self.d2t)} | changes
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors(self.state_dict()), folder / "model.safetensors")
        return folder
