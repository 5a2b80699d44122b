"""RoPE that depends on a sequence's length, and `hf_overrides`."""

import json

import pytest

from compiled_lora import LLM, ConfigError, SamplingParams
from compiled_lora.api.config import EngineConfig
from compiled_lora.cli import main
from compiled_lora.model.hf.config import load_hf_config
from tests.conftest import CPU
from tests.models import Oracle, generate, make_model, make_whole_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "prompt_lookup_min": 1}])
def test_each_sequence_takes_longropes_factors_by_its_own_length(tiny, drafts):
    setup = tiny("phi3-4-mini")
    config = drafts and drafts | {"num_speculative_tokens": 3, "adaptive": False}
    llm = LLM(setup.model, compile=False, speculative_config=config, max_num_seqs=8, **CPU)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    # The second round finds pages of both kinds in the prefix cache.
    for lengths in ([198, 30, 230], [150, 210, 200]):
        for output in generate(llm, setup.loras[:1], lengths, params):
            tokens, answer = list(output.prompt_token_ids), output.outputs[0]
            for token, entries in zip(answer.token_ids, answer.logprobs, strict=True):
                expected = setup.oracle.logprobs(tokens, setup.loras[0])[-1, token]
                assert abs(entries[token].logprob - expected) < 2e-3
                tokens.append(token)
    assert llm.llm_engine.core.scheduler.num_preemptions == 2


def test_dynamic_scaling_is_served_up_to_where_it_would_start(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    model = make_model(tmp_path, rope_parameters=rope, max_position_embeddings=64)
    Oracle(model).assert_matches(*generate(LLM(model, compile=False, **CPU), [None], [60]))
    with pytest.raises(ConfigError, match="has 64 positions"):
        LLM(model, compile=False, max_model_len=65, **CPU)


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    ],
)
def test_yarn_from_overrides_goes_past_the_stated_length(tmp_path, overrides):
    stated = {"max_position_embeddings": 64}
    model = make_model(tmp_path / "model", rope_parameters={"rope_theta": 500.0}, **stated)
    scaled = make_model(tmp_path / "scaled", rope_parameters=YARN | {"rope_theta": 500.0}, **stated)
    settings = CPU | {"compile": False, "hf_overrides": overrides}
    llm = LLM(model, max_model_len=256, **settings)
    Oracle(scaled).assert_matches(*generate(llm, [None], [250]))
    assert LLM(model, **settings).llm_engine.core.limits.max_model_len == 64
    with pytest.raises(ConfigError, match="has 256 positions"):
        LLM(model, max_model_len=257, **settings)


@pytest.mark.parametrize(
    "overrides", [{"text_config": {"rope_theta": 77.0}}, {"rope_parameters": {"rope_theta": 77.0}}]
)
def test_overrides_reach_a_multimodal_models_text(tmp_path, overrides):
    make_whole_model(tmp_path, "llava")
    config = load_hf_config(EngineConfig(model=str(tmp_path), hf_overrides=overrides))
    assert config.text_config.rope_parameters == {"rope_type": "default", "rope_theta": 77.0}
    assert config.text_config.hidden_size == 64


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scalng": {}}, "names 'rope_scalng', which the model's config lacks"),
        ({"hidden_size": "wide"}, "does not fit the model"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "does not fit the model"),
        ({"rope_parameters": {"rope_type": "yran"}}, "yran"),
        ("{}", "must be a dict"),
    ],
)
def test_overrides_that_cannot_apply_are_refused(eager, overrides, message):
    with pytest.raises(ValueError, match=message):
        eager(hf_overrides=overrides)


def test_the_flag_takes_json(llama):
    flags = ["--hf-overrides", json.dumps({"no_such_field": 1}), "--device", "cpu"]
    with pytest.raises(SystemExit, match="'no_such_field'"):
        main(["generate", str(llama.model), "--prompt", "a", *flags])
