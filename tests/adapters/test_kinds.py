"""Every kind of adapter, together in one batch, against PEFT."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from compiled_lora import LLM, AdapterError, LoRAMix, LoRARequest, SamplingParams
from tests.conftest import CPU
from tests.models import (
    VOCAB,
    Oracle,
    generate,
    make_adapter,
    make_model,
    make_requests,
    ours,
    random_prompt,
    scored,
)

INVOCATION = [7, 8, 9]
ALL, Q = {"target_modules": "all-linear"}, {"target_modules": ["q_proj"]}
TABLES = ["embed_tokens", "lm_head"]
KINDS = {
    "rank 512": {"r": 512, "lora_alpha": 64, "target_modules": ["o_proj"]},
    "dora": ALL | {"r": 20, "use_dora": True, "use_rslora": True},
    "lora_bias": ALL | {"lora_bias": True, "lora_alpha": 20},
    "bias all": Q | {"bias": "all", "lora_bias": True},
    "bias lora_only with dora": Q | {"bias": "lora_only", "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "embedding and head": {"target_modules": TABLES, "r": 5},
    "tables with dora": {"target_modules": TABLES, "use_dora": True},
    "tables kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tied at a rank of their own": {"target_modules": TABLES, "ensure_weight_tying": True}
    | {"rank_pattern": {"embed_tokens": 3}},
    "saved norms": Q | {"modules_to_save": ["norm"]},
    "saved embedding": Q | {"modules_to_save": ["embed_tokens"]},
    "saved head": Q | {"modules_to_save": ["lm_head"]},
    "saved and kept tied": Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved linears": Q | {"modules_to_save": ["k_proj", "up_proj"]},
    "trainable tokens": Q | {"trainable_token_indices": list(range(200, 100, -1))},
    "trainable by layer": Q | {"trainable_token_indices": {name: [5, 3] for name in TABLES}},
    "added, saved": Q | {"vocab": VOCAB + 7, "modules_to_save": TABLES},
    "added, saved and kept tied": Q
    | {"vocab": VOCAB + 4, "modules_to_save": TABLES, "ensure_weight_tying": True},
    "added, trainable by layer": Q
    | {"vocab": VOCAB + 3, "trainable_token_indices": {"embed_tokens": [VOCAB + 1, 4]}},
    "added, trainable": Q | {"vocab": VOCAB + 3, "trainable_token_indices": [VOCAB + 1, 4]},
    "added, lora": {"vocab": VOCAB + 5, "target_modules": TABLES, "use_dora": True},
    "fewer tokens": {"vocab": VOCAB - 11, "target_modules": ["q_proj", "lm_head"]},
    "activated": ALL | {"alora_invocation_tokens": INVOCATION},
}


def make_kinds(folder, tied):
    model = make_model(folder / "model", "qwen3", tie_word_embeddings=tied, attention_bias=True)
    loras = dict(zip(KINDS, make_requests(model, folder, KINDS), strict=True))
    return SimpleNamespace(model=model, loras=loras, oracle=Oracle(model))


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return make_kinds(tmp_path_factory.mktemp("untied"), tied=False)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return make_kinds(tmp_path_factory.mktemp("tied"), tied=True)


@pytest.fixture(scope="module")
def llm(untied):
    return LLM(untied.model, compile=False, **CPU)


def prompt_for(name, seed):
    tokens = random_prompt(20 + 5 * seed, seed, 300)["prompt_token_ids"]
    tokens[4:4] = tokens[15:15] = INVOCATION
    tokens[9:9] = [VOCAB + 1, VOCAB + 2] if name.startswith("added") else []
    return {"prompt_token_ids": tokens}


@pytest.mark.parametrize(
    ("kinds", "device", "compile"),
    [
        ("untied", "cpu", True),
        ("tied", "cpu", False),
        pytest.param("untied", "cuda", True, marks=pytest.mark.gpu),
    ],
)
def test_all_kinds_in_one_batch(request, kinds, device, compile):
    setup = request.getfixturevalue(kinds)
    loras = {**setup.loras, "base": None}
    prompts = [prompt_for(name, seed) for seed, name in enumerate(loras)]
    settings = CPU | {"device": device, "compile": compile, "gpu_memory_utilization": 0.03}
    with LLM(setup.model, **settings) as llm:
        outputs = llm.generate(prompts, scored(6), lora_request=[*loras.values()], use_tqdm=False)
    for output in outputs:
        setup.oracle.assert_matches(output)


def test_only_its_own_requests_see_an_adapters_tokens(untied, llm):
    loras = [untied.loras["added, saved"], None, untied.loras["fewer tokens"]]
    params = SamplingParams(temperature=50, max_tokens=400, ignore_eos=True, seed=0)
    added, base, fewer = (
        max(o.outputs[0].token_ids) for o in generate(llm, loras, [3] * 3, params)
    )
    assert fewer < VOCAB - 11 <= base < VOCAB <= added
    with pytest.raises(ValueError, match="outside the vocabulary of 320"):
        llm.generate({"prompt_token_ids": [VOCAB]})


def test_a_saved_table_is_charged_only_for_the_rows_that_differ(untied, llm):
    def size(name):
        llm.llm_engine.add_lora(untied.loras[name])
        return llm.llm_engine.core.adapters.find(untied.loras[name].lora_int_id).size

    assert size("added, trainable") < VOCAB * 64 < size("saved head") < 2 * VOCAB * 64
    assert size("embedding") < VOCAB * 64


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_a_pool_for_one_adapter_holds_its_rank_on_everything(untied, tmp_path, settings):
    linears = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    modules = linears + TABLES[1 if "lora_bias" in settings else 0 :]
    folder = make_adapter(untied.model, tmp_path, r=16, target_modules=modules, **settings)
    llm = LLM(untied.model, compile=False, max_loras=1, max_lora_rank=16, **CPU)
    untied.oracle.assert_matches(*generate(llm, [LoRARequest("a", 1, folder)], [20]))


def test_tokens_before_an_invocation_share_the_base_models_cache(untied, llm):
    lora, context = untied.loras["activated"], random_prompt(150, 99)["prompt_token_ids"]
    params = SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, logprobs=3)

    def answer(tokens, lora):
        (output,) = llm.generate({"prompt_token_ids": tokens}, params, lora_request=lora)
        return output

    answer(context, None)
    invoked = answer([*context[:130], *INVOCATION, *context], lora)
    assert invoked.num_cached_tokens == 128
    untied.oracle.assert_matches(invoked)
    assert answer(invoked.prompt_token_ids, None).num_cached_tokens == 128
    assert answer(invoked.prompt_token_ids, lora).num_cached_tokens == 256
    # A later invocation moves the start, so what was adapted before it no longer is.
    again = answer([*invoked.prompt_token_ids, *INVOCATION], lora)
    untied.oracle.assert_matches(again)
    uninvoked = answer(context, lora)
    torch.testing.assert_close(ours(uninvoked), ours(answer(context, None)))


def test_a_mix_of_kinds(untied, llm):
    names, scales = ["lora_bias", "saved norms", "embedding and head"], [0.5, 1.0, -2.0]
    loras = [untied.loras[name] for name in names]
    (output,) = generate(llm, [LoRAMix(zip(loras, scales, strict=True))], [30])
    with untied.oracle.adapted(loras[1]) as model:
        for name, lora in (("first", loras[0]), ("last", loras[2])):
            model.load_adapter(lora.lora_path, name)
        for module in model.modules():
            if hasattr(module, "set_scale"):
                module.set_adapter(["default", "first", "last"])
                module.set_scale("first", scales[0])
                module.set_scale("last", scales[2])
        expected = untied.oracle.for_output(output, model)
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"dora": 1, "lora_bias": 1}, "DoRA, which cannot be mixed"),
        ({"dora": 0.5}, "DoRA, which cannot be scaled"),
        ({"activated": 1, "lora_bias": 1}, "activated LoRA, which cannot be mixed"),
        ({"saved head": 1, "added, saved": 1}, "only one may replace"),
        ({"saved head": 0.5}, "replaces lm_head.weight, so its scale must be 1"),
        ({"embedding and head": 1, "saved head": 1}, "to which another adapter adds LoRA"),
    ],
)
def test_a_mix_without_a_clear_meaning_is_refused(untied, llm, parts, message):
    with pytest.raises(AdapterError, match=message):
        generate(llm, [LoRAMix((untied.loras[name], scale) for name, scale in parts.items())], [3])


def test_an_adapters_own_tokenizer_and_template(untied, tmp_path):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "w5 {{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "base")
    added = shutil.copytree(untied.loras["added, saved"].lora_path, tmp_path / "added")
    tokenizer.add_tokens(["<go>", "<new>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "<go> {{ messages[0].content }}"
    tokenizer.save_pretrained(added)
    templated = shutil.copytree(untied.loras["dora"].lora_path, tmp_path / "templated")
    (templated / "tokenizer_config.json").write_text(json.dumps({"chat_template": "w6 w7"}))

    settings = CPU | {"skip_tokenizer_init": False, "tokenizer": tmp_path / "base"}
    llm = LLM(untied.model, compile=False, **settings)
    loras = [None, LoRARequest("added", 1, added), LoRARequest("templated", 2, templated)]
    chat = [{"role": "user", "content": "w9 <new>"}]
    outputs = llm.chat([chat] * 3, lora_request=loras)
    assert [o.prompt_token_ids for o in outputs] == [[5, 9, 0], [VOCAB, 9, VOCAB + 1], [6, 7]]
    forced = [SamplingParams(max_tokens=2, logit_bias={VOCAB + i: 99}) for i in (1, 2)]
    new, ended = (o.outputs[0] for o in llm.chat([chat] * 2, forced, lora_request=loras[1]))
    assert new.text.split() == ["<new>", "<new>"]
    assert (ended.token_ids, ended.finish_reason) == ([VOCAB + 2], "stop")

    (added / "tokenizer.json").write_text("{")
    with pytest.raises(AdapterError, match="it adds tokens, but its tokenizer fails"):
        llm.llm_engine.add_lora(LoRARequest("added", 3, added))
