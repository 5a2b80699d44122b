"""Tiny random models, adapters made by PEFT, and PEFT as the oracle."""

import contextlib
import json

import peft
import torch
import transformers

from compiled_lora import LoRARequest, SamplingParams

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2},
    "qwen3": {"tie_word_embeddings": True},
}
ADAPTERS = {
    "r8": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "r40-rslora": {"r": 40, "lora_alpha": 5, "use_rslora": True, "target_modules": "all-linear"},
    "r1-qk": {"r": 1, "target_modules": ["q_proj", "k_proj"], "layers_to_transform": [1]},
    "patterns-head": {
        "r": 4,
        "target_modules": ["v_proj", "up_proj", "down_proj", "lm_head"],
        "rank_pattern": {"up_proj": 17, r"layers\.0\.mlp\.down_proj": 33},
        "alpha_pattern": {"v_proj": 3},
    },
}


def make_model(folder, family="llama", device="cpu", **overrides):
    torch.manual_seed(0)
    settings = TINY | FAMILIES.get(family, {}) | overrides
    with torch.device(device):
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:  # these start as constants, which would hide faults
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return folder


def load_base(model, dtype=torch.float32, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)


def make_adapter(model, folder, seed=0, strength=0.05, device="cpu", **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(load_base(model, device=device), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * strength
    adapted.save_pretrained(folder)
    return folder


def make_requests(model, folder, adapters=ADAPTERS, **options):
    return [
        LoRARequest(name, i, make_adapter(model, folder / name, seed=i, **options, **settings))
        for i, (name, settings) in enumerate(adapters.items(), 1)
    ]


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompt(length, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    return {"prompt_token_ids": torch.randint(3, vocab, (length,), generator=generator).tolist()}


def scored(max_tokens=4, top=5):
    """Greedy parameters that report the log-probabilities of every position."""
    return SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=top, prompt_logprobs=top
    )


class Oracle:
    def __init__(self, model, dtype=torch.float32, device="cpu"):
        self.base = load_base(model, dtype, device)

    @contextlib.contextmanager
    def adapted(self, request):
        if request is None:
            yield self.base
            return
        model = peft.PeftModel.from_pretrained(self.base, request.lora_path)
        try:
            yield model
        finally:
            self.base = model.unload()
            vars(self.base).pop("peft_config", None)

    @torch.no_grad()
    def logprobs(self, tokens, request=None):
        """Row p holds the distribution of token p + 1."""
        with self.adapted(request) as model:
            logits = model(input_ids=torch.tensor([tokens], device=self.base.device)).logits
        return logits[0].float().log_softmax(-1).cpu()

    def for_output(self, output, request):
        """This model's values for each log-probability that `reported` lists."""
        table = self.logprobs(output.prompt_token_ids + output.outputs[0].token_ids, request)
        rows, tokens, _ = zip(*reported(output), strict=True)
        return table[rows, tokens]

    def assert_matches(self, output):
        """Within 2e-3 of PEFT; and an adapter must have an effect, or that would prove nothing."""
        actual, expected = ours(output), self.for_output(output, output.lora_request)
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
        if output.lora_request is not None and len(output.prompt_token_ids) > 1:
            assert (expected - self.for_output(output, None)).abs().max() > 2e-2


def reported(output):
    """(row of the oracle's table, token, log-probability) for all that an output reports."""
    prompt = output.prompt_logprobs or [None] * len(output.prompt_token_ids)
    positions = [*prompt[1:], *output.outputs[0].logprobs]
    return [
        (row, token, entry.logprob)
        for row, entries in enumerate(positions)
        for token, entry in (entries or {}).items()
    ]


def ours(output):
    return torch.tensor([logprob for _, _, logprob in reported(output)])
