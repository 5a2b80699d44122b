"""The rule for vLLM's settings and fields that we lack."""

import dataclasses
import enum

import numpy as np
import pytest

from compiled_lora import LLM, ConfigError, SamplingParams
from compiled_lora.api.config import EngineConfig
from compiled_lora.api.vllm_options import accepts_field, field_refusal
from compiled_lora.api.vllm_options.rule import warn_once
from compiled_lora.api.vllm_options.settings import SETTINGS
from tests.models import random_prompt
from tools import vllm_options as tool

DEFAULT = EngineConfig(model="m")
YARN = {"rope_type": "yarn", "factor": 4.0}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
# What lm-eval 0.4.13's vLLM backend passes when it is told only the model.
LM_EVAL = {"revision": None, "dtype": "auto", "tokenizer": None, "tokenizer_mode": "auto"}
LM_EVAL |= {"tokenizer_revision": None, "trust_remote_code": False, "tensor_parallel_size": 1}
LM_EVAL |= {"max_model_len": None, "max_num_seqs": None, "quantization": None, "seed": 1234}
LM_EVAL |= {"enable_lora": False, "max_lora_rank": 16}


@pytest.fixture(autouse=True)
def nothing_logged_yet():
    warn_once.cache_clear()


def config(**settings):
    return EngineConfig.from_arguments("m", settings)


def test_lm_evals_settings_start_an_engine(llama, caplog):
    older = {"swap_space": 4, "gpu_memory_utilization": 0.1, "disable_log_stats": True}
    with LLM(
        model=llama.model, enforce_eager=True, skip_tokenizer_init=True, **LM_EVAL | older
    ) as llm:
        (output,) = llm.generate(random_prompt(3), SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 2
    assert "no effect" not in caplog.text


def test_none_is_the_default():
    names = [field.name for field in dataclasses.fields(EngineConfig)][1:]
    assert config(**dict.fromkeys([*names, *SETTINGS, "enforce_eager"])) == DEFAULT
    with pytest.raises(ConfigError, match="not supported: max_model_length"):
        config(max_model_length=None)
    with pytest.raises(ConfigError, match="model must be text"):
        LLM(None)


def test_no_row_hides_a_setting_of_ours():
    assert SETTINGS.keys().isdisjoint(field.name for field in dataclasses.fields(EngineConfig))


@pytest.mark.parametrize(
    "settings",
    [
        {"pipeline_parallel_size": 1, "task": "generate", "logits_processors": []},
        {"enable_chunked_prefill": True, "scheduling_policy": "priority", "offload_params": set()},
        {"enable_tower_connector_lora": True, "interleave_mm_strings": True, "hf_token": True},
        {"load_format": "safetensors", "max_model_len": -1},
        {"max_model_len": "auto", "structured_outputs_config": {"backend": "guidance"}},
    ],
)
def test_what_asks_for_nothing_is_accepted_in_silence(settings, caplog):
    assert config(**settings) == DEFAULT
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_size", 16),
        ("enable_chunked_prefill", False),
        ("compilation_config", {"cudagraph_capture_sizes": [1, 2]}),
        ("distributed_executor_backend", "ray"),
        ("load_format", "fastsafetensors"),
        ("kv_cache_dtype", "bfloat16"),
        ("structured_outputs_config", {"backend": "xgrammar"}),
    ],
)
def test_a_hint_is_accepted_with_one_line(name, value, caplog):
    assert config(**{name: value}) == config(**{name: value}) == DEFAULT
    (line,) = caplog.messages
    assert line.startswith(name)
    assert " has no effect: " in line


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("data_parallel_size", 2, "other than 1 is not supported: use serve's --replicas"),
        ("task", "embed", "other than 'auto' or 'generate' is not supported"),
        ("logprobs_mode", "raw_logits", "one of raw_logprobs, processed_logprobs"),
        ("disable_sliding_window", True, "is not supported: change the config with hf_overrides"),
        ("distributed_executor_backend", "external_launcher", "is not supported"),
        ("hf_token", "secret", "is not supported: set HF_TOKEN$"),
        ("load_format", "tensorizer", "not 'tensorizer'"),
        ("max_model_len", -2, "at least 1"),
        ("structured_outputs_config", {"enable_in_reasoning": True}, "enable_in_reasoning is not"),
        ("structured_outputs_config", {"bakend": "auto"}, "bakend is not supported"),
        ("structured_outputs_config", "xgrammar", "must be a dict"),
    ],
)
def test_what_we_lack_is_refused_by_name(name, value, message):
    with pytest.raises(ConfigError, match=f"^{name}.*{message}") as refusal:
        config(**{name: value})
    assert refusal.value.param == name
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("theirs", "ours", "num_lines"),
    [
        (
            {"rope_scaling": YARN, "hf_overrides": {"a": 1}},
            {"hf_overrides": {"a": 1, "rope_scaling": YARN}},
            0,
        ),
        ({"spec_method": "ngram", "spec_tokens": 3}, {"speculative_config": NGRAM}, 0),
        ({"speculative_config": NGRAM | {"enforce_eager": True}}, {"speculative_config": NGRAM}, 1),
        ({"load_format": "bitsandbytes"}, {"quantization": "bitsandbytes"}, 0),
        ({"max_num_batched_tokens": 65_536}, {"max_num_batched_tokens": 32_768}, 1),
    ],
)
def test_other_spellings_of_our_settings(theirs, ours, num_lines, caplog):
    assert config(**theirs) == config(**ours) != DEFAULT
    assert len(caplog.messages) == num_lines


def test_a_setting_in_two_spellings_is_refused():
    with pytest.raises(ConfigError, match="spec_tokens contradicts speculative_config"):
        config(spec_tokens=2, speculative_config=NGRAM)


class OutputKind(enum.Enum):
    CUMULATIVE = 0
    DELTA = 1


@pytest.mark.parametrize(
    ("name", "idle", "other"),
    [
        ("best_of", 1, 2),
        ("tools", [], [{}]),
        ("tool_choice", "auto", "required"),
        ("suffix", "", "end"),
        ("modalities", ["text"], ["audio"]),
        ("truncation", "disabled", "auto"),
        ("previous_response_id", None, "resp_1"),
        ("output_kind", OutputKind.CUMULATIVE, OutputKind.DELTA),
        ("prompt_logprob_token_ids", None, np.zeros((2, 2))),
        ("web_search_options", None, {}),
        ("text", None, ""),  # the server filters a message's parts by this rule
    ],
)
def test_a_field_is_refused_unless_it_asks_for_nothing(name, idle, other, caplog):
    assert accepts_field(name, idle)
    assert not accepts_field(name, other)
    assert field_refusal(name).startswith(f"the field {name!r} is not supported")
    assert caplog.messages == []


def test_a_fields_hint_is_logged_once(caplog):
    assert accepts_field("cache_control", {"type": "ephemeral"})
    assert accepts_field("spaces_between_special_tokens", False)
    assert all(accepts_field("stream_interval", count) for count in (1, 2, 3))
    (line,) = caplog.messages
    assert line.startswith("the field 'stream_interval' has no effect")


def test_the_tool_finds_what_a_new_vllm_has_added(tmp_path):
    classes = dict.fromkeys(tool.FRONTEND_CLASSES + tool.REQUEST_CLASSES, "pass")
    classes |= {
        "ParallelConfig": "nnodes: int = Field(default=2)",
        "EngineArgs": "nnodes: int = ParallelConfig.nnodes; dtype: str; new_setting: int = 0",
        "AsyncEngineArgs": "enable_log_requests: bool = False",
        "LLM": "def __init__(self, *, seed=0, new_argument=None): pass",
        "FrontendArgs": "ssl_keyfile: str; middleware: list; new_flag: bool; _private: int",
        "BatchFrontendArgs": "input_file: str",
        "SamplingParams": "top_p: float; skip_clone: bool; new_sampling: int",
        "CompletionRequest": "prompt: str; suffix: str; new_field: int",
    }
    for path in tool.FLAG_FILES:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("add = parser.add_argument('--headless', '-tp', '-new')")
    text = "".join(f"class {name}:\n    {body}\n" for name, body in classes.items())
    (tmp_path / "sampling_params.py").write_text(text)
    assert list(tool.compare(tool.Source(tmp_path))) == [
        "setting new_argument: unknown",
        "setting new_setting: unknown",
        "setting nnodes: refused at its default, 2",
        "flag -new: unknown",
        "flag new_flag: unknown",
        "sampling field new_sampling: unknown",
        "request field new_field: unknown",
    ]
