"""Split models and adapters against PEFT."""

import json
import logging
import shutil

import pytest
import torch
import transformers

from compiled_lora import LLM, ConfigError, LoRAMix
from compiled_lora.api.config import EngineConfig
from compiled_lora.distributed.tp_plan import sharding_for
from compiled_lora.model.hf.config import load_hf_config
from compiled_lora.model.loader import load_model
from tests.adapters.test_experts import write_by_hand
from tests.adapters.test_kinds import make_kinds, prompt_for
from tests.distributed.conftest import TWO
from tests.models import (
    FAMILIES,
    MULTIMODAL,
    Oracle,
    generate,
    load_base,
    make_model,
    make_multimodal,
    make_requests,
    ours,
    scored,
)

pytestmark = pytest.mark.usefixtures("ranks_on_threads")
EAGER = TWO | {"compile": False}
LENGTHS = [5, 130, 1, 64, 33]


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_peft(tiny, family):
    setup = tiny(family)
    with LLM(setup.model, **EAGER) as llm:
        for output in generate(llm, [*setup.loras, None], LENGTHS):
            setup.oracle.assert_matches(output)


@pytest.mark.parametrize("tied", [False, True])
def test_every_kind_of_adapter(tmp_path, tied):
    setup = make_kinds(tmp_path, tied)
    prompts = [prompt_for(name, seed) for seed, name in enumerate(setup.loras)]
    with LLM(setup.model, **EAGER) as llm:
        outputs = llm.generate(prompts, scored(6), lora_request=[*setup.loras.values()])
    for output in outputs:
        setup.oracle.assert_matches(output)


def test_fewer_kv_heads_than_ranks_and_a_vocabulary_that_does_not_divide(tmp_path):
    model = make_model(tmp_path / "model", "qwen2", vocab_size=307)
    loras, oracle = make_requests(model, tmp_path), Oracle(model)
    with LLM(model, **EAGER | {"tensor_parallel_size": 4}) as llm:
        for output in generate(llm, [*loras, None], LENGTHS):
            oracle.assert_matches(output)


def test_a_checkpoint_in_several_files(tiny, tmp_path):
    setup = tiny("mixtral")
    load_base(setup.model).save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with LLM(tmp_path, **EAGER) as llm:
        for output in generate(llm, [*setup.loras, None], LENGTHS):
            setup.oracle.assert_matches(output)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint(tmp_path, kind):
    whole, lora = make_multimodal(tmp_path, kind)
    with LLM(tmp_path / "model", **EAGER) as llm:
        for output in generate(llm, [lora, None], [40, 30]):
            Oracle(whole).assert_matches(output)


def test_a_plan_that_splits_both_halves_of_a_dense_linear(tiny, monkeypatch):
    setup = tiny("phi3")
    plan = {"layers.*.mlp.gate_up_proj": "packed_colwise", "layers.*.mlp.down_proj": "rowwise"}
    monkeypatch.setattr(transformers.Phi3Config, "base_model_tp_plan", plan)
    with LLM(setup.model, **EAGER) as llm:
        mlp = llm.llm_engine.core.executor.runner.decoder.model.model.layers[0].mlp
        assert len(mlp.gate_up_proj.weight) == 112
        with torch.no_grad():  # nothing gathers its outputs
            assert mlp.gate_up_proj(torch.ones(1, 64)).shape == (1, 112)
        for output in generate(llm, [*setup.loras, None], LENGTHS):
            setup.oracle.assert_matches(output)


def test_an_adapter_with_a_tensor_for_each_expert(tiny, tmp_path):
    setup = tiny("olmoe")
    lora, merged = write_by_hand(setup.model, tmp_path, use_dora=True)
    with LLM(setup.model, **EAGER) as llm:
        (output,) = generate(llm, [lora], [60])
    expected = Oracle(merged).for_output(output, None)
    torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


def test_adapters_come_back_from_disk_into_a_small_pool(llama):
    loras = [*llama.loras, LoRAMix([(llama.loras[0], 0.5)])] * 2
    with LLM(
        llama.model, **EAGER | {"max_loras": 1, "max_lora_rank": 48, "max_cpu_loras": 1}
    ) as llm:
        outputs = generate(llm, loras, range(3, 13))
        assert llm.llm_engine.core.stats().lora_evictions_total
    for split, whole in zip(outputs, generate(llama.engine(), loras, range(3, 13)), strict=True):
        torch.testing.assert_close(ours(split), ours(whole), atol=1e-3, rtol=0)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_a_rank_holds_its_shard_and_logs_the_rest(tiny, caplog, family, load_format):
    config = EngineConfig(model=str(tiny(family).model), load_format=load_format)
    arguments = (load_hf_config(config), torch.device("cpu"), torch.float16)
    whole = load_model(config, *arguments).model
    with caplog.at_level(logging.INFO, "compiled_lora"):
        two = EngineConfig(**vars(config) | {"tensor_parallel_size": 2})
        loaded = load_model(two, *arguments, sharding_for(two, rank=0))
    assert "every rank holds all of the norms and of model.embed_tokens.weight" in caplog.text
    for name, parameter in loaded.model.named_parameters():
        expected = whole.get_parameter(name)
        is_halved = name in loaded.shard_rules and not name.endswith("down_proj_bias")
        assert parameter.nbytes * (1 + is_halved) == expected.nbytes
        assert parameter.isfinite().all()
    assert "lm_head.weight" in loaded.shard_rules
    assert any("down_proj" in name for name in loaded.shard_rules)
    torch.testing.assert_close(dict(loaded.model.named_buffers()), dict(whole.named_buffers()))


@pytest.mark.parametrize(
    ("ranks", "overrides", "cause"),
    [
        (3, {}, "the 4 attention heads do not divide by 3"),
        (2, {"intermediate_size": 111}, "the 111 outputs of model.layers.0.mlp.gate_proj"),
        (2, {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48}, "3 heads of"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, ranks, overrides, cause):
    model = make_model(tmp_path, **overrides)
    with pytest.raises(ConfigError, match=f"cannot be split over {ranks} ranks: .*{cause}"):
        LLM(model, **EAGER | {"tensor_parallel_size": ranks})


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"num_hidden_layers": 4}, "lacks 9 weights"), ({"intermediate_size": 56}, "another shape")],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(llama, tmp_path, change, cause):
    path = shutil.copytree(llama.model, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        LLM(path.parent, **EAGER)
