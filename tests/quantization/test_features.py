"""The engine's other features on quantised bases, against PEFT on the dequantised weights."""

import json

import pytest
import torch

from compiled_lora import LLM, LoRAMix
from compiled_lora.api.config import EngineConfig
from compiled_lora.model.binding import quantized_weight_of
from compiled_lora.model.hf.build import load_reference_model
from tests.adapters.test_experts import write_by_hand
from tests.adapters.test_kinds import KINDS, prompt_for
from tests.conftest import CPU
from tests.distributed.conftest import TWO, ranks_on_threads  # noqa: F401
from tests.models import (
    ADAPTERS,
    Oracle,
    adapters_for,
    generate,
    make_model,
    make_requests,
    ours,
    scored,
)
from tests.processes import finish, spawn
from tests.runner import starting
from tests.speculation.conftest import greedy
from tests.speculation.eagle import Head

LENGTHS = [5, 130, 1, 33, 20]


class Base:
    """A checkpoint with the settings that quantise it, and adapters made on what that gives."""

    def __init__(self, model, folder, adapters, **settings):
        self.model = model
        self.settings = settings
        config = EngineConfig.from_arguments(model, settings)
        dequantized = load_reference_model(config, torch.device("cpu"), torch.float32)
        self.oracle = Oracle(dequantized)
        self.loras = dict(zip(adapters, make_requests(dequantized, folder, adapters), strict=True))

    def start(self, **settings):
        llm = LLM(self.model, **CPU | {"compile": False} | self.settings | settings)
        model = llm.llm_engine.core.executor.runner.decoder.model
        assert any(map(quantized_weight_of, model.parameters()))
        return llm

    def check(self, llm, lengths=LENGTHS, params=None):
        for output in generate(llm, [*self.loras.values(), None], lengths, params):
            self.oracle.assert_matches(output)


def at_load(folder, family, quantization, adapters=None, **sizes):
    model = make_model(folder / "model", family, **sizes)
    return Base(model, folder, adapters or adapters_for(family), quantization=quantization)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "tie_word_embeddings": False, "attention_bias": True}
    return at_load(tmp_path_factory.mktemp("kinds"), "qwen3", "bitsandbytes", KINDS, **sizes)


def test_every_kind_of_adapter(kinds):
    loras = {**kinds.loras, "base": None}
    prompts = [prompt_for(name, seed) for seed, name in enumerate(loras)]
    llm = kinds.start()
    for output in llm.generate(prompts, scored(), lora_request=[*loras.values()], use_tqdm=False):
        kinds.oracle.assert_matches(output)


def test_the_unquantised_weights_would_not_pass(kinds):
    (output,) = generate(kinds.start(), [kinds.loras["dora"]], [30])
    unquantized = Oracle(kinds.model).for_output(output, output.lora_request)
    assert (ours(output) - unquantized).abs().max() > 0.1


def test_a_mix(kinds):
    scales = {"lora_bias": 0.5, "embedding and head": -2.0}
    mix = LoRAMix([(kinds.loras["saved norms"], 1), *((kinds.loras[n], scales[n]) for n in scales)])
    (output,) = generate(kinds.start(), [mix], [30])
    with kinds.oracle.adapted(kinds.loras["saved norms"]) as model:
        for name in scales:
            model.load_adapter(kinds.loras[name].lora_path, name)
        for module in filter(lambda module: hasattr(module, "set_scale"), model.modules()):
            module.set_adapter(["default", *scales])
            for name, scale in scales.items():
                module.set_scale(name, scale)
        expected = kinds.oracle.for_output(output, model)
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("qwen3_5_text", "bitsandbytes"),
        ("qwen3_5_moe_text", "fp8"),
        ("nemotron_h", "fp8"),
        ("gpt2", "bitsandbytes"),  # its linears have their inputs first
        ("gpt_oss", "fp8"),  # and so have its experts
        ("phi3", "fp8"),  # q, k and v are one linear
        ("deepseek_v3", "fp8"),
        ("gemma4_text-e2b", "fp8"),
    ],
)
def test_families(tmp_path, family, quantization):
    base = at_load(tmp_path, family, quantization)
    llm = base.start()
    base.check(llm)
    base.check(llm, [1])


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
def test_speculation(tmp_path, method):
    depth = 8 if method == "eagle3" else 2
    base = at_load(tmp_path, "llama", "fp8", {"r8": ADAPTERS["r8"]}, num_hidden_layers=depth)
    config = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    if method == "eagle3":
        config["model"] = Head(base.oracle.base, torch.arange(250)).save(tmp_path / "head")
    else:
        config |= {"prompt_lookup_min": 1} if method == "ngram" else {"model": base.model}
    llm = base.start(speculative_config=config, max_num_seqs=8)
    base.check(llm, [90, 120], greedy(12, logprobs=5))
    assert llm.speculation_stats[None].num_drafts
    if method == "draft_model":
        assert llm.speculation_stats[None].rate > 0.5


@pytest.mark.usefixtures("ranks_on_threads")
@pytest.mark.parametrize("quantization", ["fp8", "bitsandbytes"])
def test_two_ranks_of_a_dense_model(tmp_path, quantization):
    names = ["dora", "bias all", "saved linears", "tables with dora"]
    adapters = {name: KINDS[name] for name in names}
    sizes = {"num_hidden_layers": 2, "intermediate_size": 192, "attention_bias": True}
    base = at_load(tmp_path, "llama", quantization, adapters, **sizes)
    with base.start(**TWO) as llm:
        base.check(llm)


@pytest.mark.usefixtures("ranks_on_threads")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_two_ranks_of_a_mixture(tmp_path, family):
    base = at_load(tmp_path, family, "fp8")
    with base.start(**TWO) as llm:
        base.check(llm)


@pytest.mark.usefixtures("ranks_on_threads")
@pytest.mark.parametrize(
    "name", ["ct-w4a16-experts", "awq-experts", "gpt-oss", "fp8-fused-experts", "ct-nvfp4"]
)
def test_two_ranks_of_a_checkpoint(published, name):
    checkpoint = published(name)
    oracle = Oracle(checkpoint.dequantized)
    with LLM(checkpoint.folder, compile=False, **TWO) as llm:
        for output in generate(llm, [*checkpoint.loras, None], LENGTHS):
            oracle.assert_matches(output)


def test_dora_on_each_expert_takes_its_norms_from_the_dequantised_weights(published, tmp_path):
    checkpoint = published("ct-w4a16-experts")
    checkpoint.dequantized.save_pretrained(tmp_path / "dequantized")
    lora, merged = write_by_hand(tmp_path / "dequantized", tmp_path, use_dora=True)
    (output,) = generate(LLM(checkpoint.folder, compile=False, **CPU), [lora], [60])
    expected = Oracle(merged).for_output(output, None)
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)
    assert (expected - Oracle(checkpoint.dequantized).for_output(output, None)).abs().max() > 0.1


@pytest.mark.long
def test_a_warm_start_in_another_process_compiles_nothing(tmp_path, capsys):
    base = at_load(tmp_path, "qwen3_moe", "fp8", num_hidden_layers=1)
    settings = {"quantization": "fp8", "device": "cpu", "cache_dir": str(tmp_path / "cache")}
    arguments = (base.model, base.loras["experts"].lora_path, json.dumps(settings))
    starting.main(*arguments)
    cold = json.loads(capsys.readouterr().out)
    warm = json.loads(finish(spawn("-m", "tests.runner.starting", *arguments, CXX="/bin/false")))
    assert cold["pieces_compiled"] == warm["pieces_loaded"] > 0
    assert not warm["unwanted imports"]
    assert warm["answers"] == cold["answers"]
    llm = base.start(compile=True, **settings)
    base.check(llm)
    base.check(llm, [1])
