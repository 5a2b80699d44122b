"""Tiny random models, adapters made by PEFT, and PEFT as the oracle."""

import contextlib
import copy
import itertools
import json
import re
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from compiled_lora import LoRARequest, SamplingParams

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "adapter_model.safetensors"
TABLE = re.compile(r"(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight")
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
    "mistral": {"sliding_window": 20},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {"sliding_window": 20, "sliding_window_pattern": 3, "head_dim": 24},
    "phi3": {"sliding_window": 20},
    "olmo2": {},
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.3},
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 5, "sliding_window": 20},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "granitemoe": {"num_local_experts": 5, "intermediate_size": 32},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 20},
    "phimoe": {"num_local_experts": 5, "sliding_window": 20, "lm_head_bias": True},
    "qwen2_moe": {
        "num_experts": 5,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
        "mlp_only_layers": [1],
    },
}
MULTIMODAL = {"gemma3": "gemma3_text", "llava": "llama"}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET = _HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 24, "mamba_chunk_size": 16}
_SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_QWEN_SPARSE = _SPARSE | {"num_experts": 5, "shared_expert_intermediate_size": 40}
_ROUTED = _SPARSE | {"n_routed_experts": 6, "n_group": 2, "topk_group": 1}
_LATENT = _ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 32, "head_dim": 8}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "num_hidden_layers": 2}
_WINDOW_THEN_FULL = ["sliding_attention", "full_attention"]
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": _WINDOW_THEN_FULL * 2, "sliding_window": 20}
_SHARED_KV |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
_SHARED_KV |= {"vocab_size_per_layer_input": VOCAB}
_LARGE_GEMMA4 = {"sliding_window": 20, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_LARGE_GEMMA4 |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 6, "long_factor": [1, 2, 3, 4, 5, 6]}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_SPARSE,
    "qwen3_next": _DELTA_NET | _QWEN_SPARSE,
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 24, "n_groups": 2}
    | {"moe_shared_expert_intermediate_size": 40, "chunk_size": 16},
    "granitemoehybrid": _HYBRID
    | _MAMBA
    | {"num_local_experts": 5, "intermediate_size": 32, "shared_intermediate_size": 40},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "num_hidden_layers": 2, "lm_head_multiplier": 0.5},
    "lfm2": {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
}
"""The families with recurrent layers."""
NEWER_ATTENTION = {
    "gemma4_text-e2b": _SHARED_KV | {"global_head_dim": 32, "final_logit_softcapping": 3.0},
    "gemma4_text-31b": _LARGE_GEMMA4 | {"layer_types": ["sliding_attention", *_WINDOW_THEN_FULL]},
    "gemma4_text-moe": _LARGE_GEMMA4
    | {"layer_types": _WINDOW_THEN_FULL, "num_hidden_layers": 2, "enable_moe_block": True}
    | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma3n_text": _SHARED_KV
    | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "granitemoehybrid-micro": _MAMBA
    | {"layer_types": ["full_attention"] * 3, "num_local_experts": 0}
    | {"shared_intermediate_size": 40, "position_embedding_type": "rope"},
    "phi3-4-mini": {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.75}
    | {"original_max_position_embeddings": 200},
    "deepseek_v3": _LATENT | {"v_head_dim": 16, "first_k_dense_replace": 1},
    "glm4_moe_lite": _LATENT | {"v_head_dim": 32},
}
"""After a dash comes the kind of model, where one model type has several."""
FAMILIES |= HYBRIDS | NEWER_ATTENTION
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


def downloaded(name=REAL_MODEL):
    """A real model's folder. Loading by name asks the Hub each time, which can take a minute."""
    files = ["*.json", "*.txt", "model.safetensors"]
    options = {"allow_patterns": files, "ignore_patterns": "*/*"}
    with contextlib.suppress(LocalEntryNotFoundError):
        folder = Path(snapshot_download(name, local_files_only=True, **options))
        # Loading by name leaves only the files that it needed.
        if all((folder / each).exists() for each in ("model.safetensors", "merges.txt")):
            return str(folder)
    return snapshot_download(name, **options)


def adapters_for(family):
    if family in ("llama", "qwen2", "qwen3"):
        return ADAPTERS
    # Phi-MoE's router is a Linear that returns a tuple, which PEFT can adapt only as a parameter.
    linears = ["q_proj", "o_proj"] if family == "phimoe" else "all-linear"
    # PEFT refuses the `out_proj` of a Mamba layer in these two.
    excluded = ["out_proj"] if family in ("nemotron_h", "falcon_h1") else None
    head = ["lm_head"] if family != "gpt_neox" else ["lm_head", "embed_in"]
    chosen = {
        "all": {"r": 3, "target_modules": linears, "exclude_modules": excluded},
        "head": {"r": 17, "target_modules": head, "modules_to_save": ["norm", "ln_1", "ln_f"]},
    }
    # In these, PEFT's "all-linear" leaves the experts out.
    if family in ("qwen3_5_moe_text", "nemotron_h", "granitemoehybrid", "gemma4_text-moe"):
        up = "experts.up_proj" if family == "nemotron_h" else "experts.gate_up_proj"
        chosen["all"]["target_parameters"] = [up, "experts.down_proj"]
    if family in HYBRIDS | NEWER_ATTENTION:
        return chosen
    if {"num_experts", "num_local_experts"} & FAMILIES[family].keys():
        names = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "router.weight"]
        chosen["experts"] = {"r": 19, "use_rslora": True, "target_modules": []}
        chosen["experts"] |= {"target_parameters": names, "rank_pattern": {"down_proj": 3}}
    else:
        chosen["dora"] = {"r": 5, "use_dora": True, "target_modules": "all-linear"}
    if family in ("gpt2", "gpt_neox", "gpt_oss", "phimoe"):
        chosen["bias"] = {"r": 2, "target_modules": linears, "bias": "all"}
    return chosen


def make_model(folder, family="llama", device="cpu", **overrides):
    torch.manual_seed(0)
    settings = TINY | FAMILIES.get(family, {}) | overrides
    with torch.device(device):
        config = transformers.AutoConfig.for_model(
            family.partition("-")[0], **copy.deepcopy(settings)
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or "bias" in name:  # these start as constants, which hide faults
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return folder


def load_base(model, dtype=torch.float32, device="cpu"):
    """With eager attention, the only kind that applies soft-capping."""
    if isinstance(model, torch.nn.Module):
        return copy.deepcopy(model).to(device)
    options = {"dtype": dtype, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(model, **options).to(device)


def resize(base, vocab_size):
    if vocab_size:
        torch.manual_seed(vocab_size)
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    return base


def make_peft_model(model, seed=0, strength=0.05, device="cpu", vocab=None, **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(settings))  # it edits lists
    adapted = peft.get_peft_model(resize(load_base(model, device=device), vocab), config)
    return perturb(adapted, strength)


def make_adapter(model, folder, seed=0, strength=0.05, device="cpu", vocab=None, **settings):
    adapted = make_peft_model(model, seed, strength, device, vocab, **settings)
    adapted.save_pretrained(folder, save_embedding_layers=True if vocab else "auto")
    return folder


def load_for_task(model, task_type, num_labels=3, device="cpu"):
    """The model that PEFT's SEQ_CLS or FEATURE_EXTRACTION adapters are trained on."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if task_type == "FEATURE_EXTRACTION":
        return transformers.AutoModel.from_pretrained(model, **options).to(device)
    auto_class = transformers.AutoModelForSequenceClassification
    return auto_class.from_pretrained(model, num_labels=num_labels, **options).to(device)


def make_task_adapter(model, folder, task_type, num_labels=3, seed=0, vocab=None, **settings):
    """Save a SEQ_CLS or FEATURE_EXTRACTION adapter, and return PEFT's model as its oracle."""
    torch.manual_seed(seed)
    base = resize(load_for_task(model, task_type, num_labels), vocab)
    settings = {"target_modules": "all-linear"} | copy.deepcopy(settings)
    adapted = perturb(peft.get_peft_model(base, peft.LoraConfig(task_type=task_type, **settings)))
    adapted.save_pretrained(folder, save_embedding_layers=True if vocab else "auto")
    return adapted.eval()


def perturb(adapted, strength=0.05):
    """Change what is trainable, as training would."""
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * strength
    return adapted


def make_requests(model, folder, adapters=ADAPTERS, **options):
    return [
        LoRARequest(name, i, make_adapter(model, folder / name, seed=i, **options, **settings))
        for i, (name, settings) in enumerate(adapters.items(), 1)
    ]


def make_whole_model(folder, kind, **overrides):
    """A model with a tower, which is also saved in `folder`."""
    torch.manual_seed(0)
    family = MULTIMODAL.get(kind, "qwen2")
    text = {"model_type": family, **TINY, **FAMILIES[family], **overrides}
    if kind == "qwen2_audio":
        audio = {"d_model": 16, "encoder_ffn_dim": 16, "encoder_layers": 1}
        tower = {"audio_config": audio | {"encoder_attention_heads": 2}}
    else:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        tower = {"vision_config": vision}
    config = transformers.AutoConfig.for_model(kind, text_config=text, **tower)
    whole = transformers.AutoModelForMultimodalLM.from_config(config).eval()
    whole.save_pretrained(folder)
    return whole


def make_multimodal(folder, kind):
    """The whole model, which is also saved in `folder / "model"`, and an adapter for its text."""
    whole = make_whole_model(folder / "model", kind)
    modules = r".*language_model.*\.(q|down)_proj"
    return whole, LoRARequest("a", 1, make_adapter(whole, folder / "a", target_modules=modules))


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file({k: v.contiguous() for k, v in change(tensors).items()}, folder / WEIGHTS)


def rename_keys(folder, old, new):
    edit_tensors(folder, lambda tensors: {k.replace(old, new): t for k, t in tensors.items()})


def save_in_shards(folder, suffix="safetensors", count=3):
    """Replace an adapter's weights with shards, and return their index's path."""
    tensors, shard_of = load_file(folder / WEIGHTS), {}
    for index in range(count):
        name = f"adapter_model-{index + 1:05}-of-{count:05}.{suffix}"
        own = {key: tensors[key].clone() for key in sorted(tensors)[index::count]}
        (save_file if suffix == "safetensors" else torch.save)(own, folder / name)
        shard_of |= dict.fromkeys(own, name)
    (folder / WEIGHTS).unlink()
    path = folder / f"adapter_model.{suffix}.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}, indent=1))
    return path


def saved_vocab_size(folder):
    tables = (t for key, t in load_file(Path(folder, WEIGHTS)).items() if TABLE.search(key))
    return max(map(len, tables), default=None)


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
        """`request` may also be None, or a model that PEFT has adapted already."""
        if not isinstance(request, LoRARequest):
            yield request or self.base
            return
        # PEFT changes its base model in place.
        base = resize(copy.deepcopy(self.base), saved_vocab_size(request.lora_path))
        yield peft.PeftModel.from_pretrained(base, request.lora_path)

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
        tokens = [*output.prompt_token_ids, *(token for _, token, _ in reported(output))]
        base_can_answer = max(tokens) < len(self.base.get_input_embeddings().weight)
        if output.lora_request is not None and len(output.prompt_token_ids) > 1 and base_can_answer:
            assert (expected - self.for_output(output, None)).abs().max() > 2e-2


def generate(llm, loras, lengths, params=None):
    """A random prompt of each length, with the adapters in turn."""
    prompts = [random_prompt(length, seed, 300) for seed, length in enumerate(lengths)]
    adapters = list(itertools.islice(itertools.cycle(loras), len(prompts)))
    return llm.generate(prompts, params or scored(), lora_request=adapters, use_tqdm=False)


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
