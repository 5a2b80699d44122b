from types import SimpleNamespace

import pytest
import torch

from compiled_lora import LLM, SamplingParams
from tests.models import ADAPTERS, VOCAB, Oracle, make_model, make_requests, random_prompt
from tests.speculation.eagle import Head

METHODS = ["ngram", "draft_model", "eagle3"]
SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "compile": False,
    "skip_tokenizer_init": True,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 100,
    "kv_cache_memory_bytes": 2**25,
    "max_loras": 8,
    "max_lora_rank": 64,
}


def greedy(max_tokens=20, **more):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **more)


@pytest.fixture(scope="session")
def setup(tmp_path_factory):
    """A target deep enough for EAGLE's layers, with adapters and a head trained on its answers."""
    folder = tmp_path_factory.mktemp("speculation")
    model = make_model(folder / "model", num_hidden_layers=8, initializer_range=0.05)
    adapters = {name: ADAPTERS[name] for name in ("r8", "patterns-head")}
    adapters["new-tokens"] = {"r": 2, "target_modules": ["q_proj"], "vocab": VOCAB + 9}
    loras, oracle = make_requests(model, folder, adapters, strength=0.02), Oracle(model)
    plain = LLM(model, **SETTINGS | {"max_num_seqs": 256, "max_num_batched_tokens": 2048})
    prompts = [random_prompt(4, seed) for seed in range(1000, 1768)]
    answers = plain.generate(prompts, greedy(16), use_tqdm=False)
    texts = torch.tensor([o.prompt_token_ids + o.outputs[0].token_ids for o in answers])
    torch.manual_seed(0)
    commonest = texts.flatten().bincount().topk(250).indices.sort().values
    head = Head(oracle.base, commonest).fit(texts, steps=300)
    own = {
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 3},
        "draft_model": {"model": model},
        "eagle3": {"model": head.save(folder / "head")},
    }

    def start(method, speculative=(), **settings):
        config = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
        config |= own[method] | dict(speculative)
        return LLM(model, speculative_config=config, **SETTINGS | settings)

    return SimpleNamespace(
        model=model, loras=loras, oracle=oracle, plain=plain, head=head, start=start
    )
