"""The released interfaces: that of a7b6e3f in the lists here, and later ones in promises-*.txt."""

import dataclasses
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import compiled_lora
from compiled_lora import LLM, LoRARequest, SamplingParams, cli, ops
from compiled_lora.api.config import EngineConfig
from compiled_lora.passes import PASSES
from tests.models import random_prompt
from tests.release.promises import promises
from tests.server.conftest import serving, text_model  # noqa: F401

SIGNATURES = {
    "LLM": "model, **settings",
    "LLM.generate": "self, prompts, sampling_params=None, *, lora_request=None, use_tqdm=True",
    "LLM.chat": "self, messages, sampling_params=None, *, lora_request=None, use_tqdm=True, "
    "chat_template=None, chat_template_kwargs=None",
    "LLM.get_tokenizer": "self",
    "LLM.close": "self",
    "LLM.__enter__": "self",
    "LoRARequest": "lora_name, lora_int_id, lora_path, load_inplace=False",
    "LoRAMix": "adapters",
    "SamplingParams": "n=1, *, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0, seed=None, "
    "max_tokens=16, min_tokens=0, stop=None, stop_token_ids=None, ignore_eos=False, logprobs=None, "
    "prompt_logprobs=None, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0, "
    "logit_bias=None, detokenize=True, skip_special_tokens=True",
    "RequestOutput": "request_id, prompt, prompt_token_ids, prompt_logprobs, outputs, finished, "
    "lora_request, num_cached_tokens",
    "CompletionOutput": "index, text, token_ids, cumulative_logprob, logprobs, finish_reason, "
    "stop_reason",
    "Logprob": "logprob, rank, decoded_token, token_bytes=None",
    "engine.add_request": "request_id, prompt, params, *, lora_request=None",
    "engine.abort_request": "request_ids",
    "engine.step": "",
    "engine.has_unfinished_requests": "",
    "engine.add_lora": "lora_request",
    "engine.remove_lora": "lora_id",
    "engine.pin_lora": "lora_id",
    "engine.list_loras": "",
    "ops.lora_linear": "x, weight, lora_a, lora_b, indices, *, bias=None, scale=1.0",
    "ops.gate_linear": "x, weight, bias=None, *, out_dtype=None",
}
SETTINGS = {
    "tokenizer": None,
    "revision": None,
    "hf_overrides": None,
    "trust_remote_code": False,
    "load_format": "auto",
    "skip_tokenizer_init": False,
    "device": "auto",
    "dtype": "auto",
    "quantization": None,
    "seed": 0,
    "compile": True,
    "cuda_graphs": True,
    "disabled_passes": (),
    "cache_dir": None,
    "debug_dump_dir": None,
    "max_model_len": None,
    "max_num_seqs": 256,
    "max_num_batched_tokens": None,
    "gpu_memory_utilization": None,
    "kv_cache_memory_bytes": None,
    "kv_cache_dtype": "auto",
    "enable_prefix_caching": True,
    "enable_lora": True,
    "max_loras": None,
    "max_lora_rank": None,
    "max_cpu_loras": None,
    "lora_host_memory_bytes": None,
    "lora_disk_bytes": None,
    "tensor_parallel_size": 1,
    "distributed_timeout_seconds": 600,
    "speculative_config": None,
}
SPECULATIVE_CONFIGS = [
    {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 3, "adaptive": False},
    {"method": "draft_model", "model": "m", "revision": "r", "draft_tensor_parallel_size": 1},
    {"method": "eagle3", "model": "m"},
]
COMMANDS_WITH_SETTINGS = [
    "generate m --prompt p",
    "serve m",
    "verify m a",
    "warmup m",
    "cache explain m",
    "dump m --out d",
]
# Each command at its shortest, with its own flags. `FLAG=VALUE` gives a flag's default.
COMMANDS = {
    "generate m --prompt p": "--prompt q; --lora-modules a=b c=d; --raw; --json; "
    "--max-tokens=128; --temperature=0; --top-p=1",
    "generate m --input f": "--raw",
    "serve m": "--host=127.0.0.1; --port=8000; --api-key a b; --served-model-name a b; "
    "--chat-template f; --lora-modules a=b c=d; --lora-root d; --allow-runtime-lora-updating; "
    "--max-queued-requests=4096; --replicas 2",
    "bench": "--base-url=http://127.0.0.1:8000; --api-key k; --models a b; --zipf; "
    "--num-prompts=128; --request-rate 2.5; --input-len=256; --input-len 1 2; --output-len=128; "
    "--output-len 1 2; --vocab-size=30000; --seed=0; --json f; --plot f",
    "verify m a": "--prompt p; --all-tensors",
    "warmup m": "--json",
    "cache list": "--cache-dir d",
    "cache verify": "--cache-dir d",
    "cache prune": "--cache-dir d; --unused-days 1.5; --all",
}
PASS_NAMES = [
    "fuse_expand",
    "gate_gemm",
    "router_top_k",
    "merge_linears",
    "fuse_swiglu",
    "fuse_rotary",
    "fuse_norm",
]
METRICS = [
    "num_requests_running",
    "num_requests_waiting",
    "request_success_total",
    "num_preemptions_total",
    "prompt_tokens_total",
    "generation_tokens_total",
    "time_to_first_token_seconds_bucket",
    "inter_token_latency_seconds_bucket",
    "e2e_request_latency_seconds_bucket",
    "kv_cache_usage_perc",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
    "lora_adapters",
    "lora_loads_total",
    "lora_evictions_total",
    "lora_waits_total",
    "lora_pool_usage_perc",
    "lora_host_bytes",
    "spec_decode_num_drafts_total",
    "spec_decode_num_draft_tokens_total",
    "spec_decode_num_accepted_tokens_total",
]
SHARED_FIELDS = {
    "model": "base",
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.9,
    "seed": 1,
    "max_tokens": 4,
    "stop": ["stop"],
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {"7": 100},
    "stream": False,
    "stream_options": {"include_usage": True},
    "response_format": {"type": "text"},
    "top_k": 5,
    "min_p": 0.1,
    "min_tokens": 1,
    "repetition_penalty": 1.1,
    "stop_token_ids": [9],
    "ignore_eos": True,
    "skip_special_tokens": False,
    "adapters": [{"name": "a", "scale": 0.5}],
}
ROUTE_FIELDS = {
    "completions": {"prompt": [7, 7, 7], "echo": True, "logprobs": 1},
    "chat/completions": {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
        "max_completion_tokens": 4,
        "logprobs": True,
        "top_logprobs": 1,
        "add_generation_prompt": True,
        "continue_final_message": False,
        "chat_template_kwargs": {"opening": "x"},
    },
}
FOUR_DRAFTS = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
FOUR_DRAFTS |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}


def test_every_promise_of_a_later_release_is_kept(text_model):  # noqa: F811
    kept = set(promises(text_model))
    lists = [path.read_text() for path in Path(__file__).parent.glob("promises-*.txt")]
    assert lists
    assert [line for text in lists for line in text.splitlines() if line not in kept] == []


def test_the_exports_and_the_script():
    released = {"LLM", "LoRAMix", "LoRARequest", "SamplingParams", "AdapterError", "RankError"}
    assert released | {"CompletionOutput", "Logprob", "RequestOutput"} <= {*compiled_lora.__all__}
    assert issubclass(compiled_lora.AdapterError, ValueError)
    assert issubclass(compiled_lora.RankError, RuntimeError)
    (script,) = entry_points(group="console_scripts", name="compiled-lora")
    assert script.load() is cli.main


@pytest.mark.parametrize(("name", "released"), SIGNATURES.items())
def test_a_released_call_binds_as_it_did(llama, name, released):
    """Each parameter keeps its name, kind, place and default. New ones must be optional."""
    names = vars(compiled_lora) | {"engine": llama.engine().llm_engine, "ops": ops}
    current, old = (
        inspect.signature(eval(code, names)).parameters for code in (name, f"lambda {released}: 0")
    )
    for parameter in old.values():
        now = current[parameter.name]
        assert (now.kind, now.default) == (parameter.kind, parameter.default)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert list(current).index(now.name) == list(old).index(now.name)
    assert all(p.default is not p.empty for p in current.values() if p.name not in old)


def test_the_settings_and_their_defaults():
    config = EngineConfig.from_arguments("m", {})
    assert {name: getattr(config, name) for name in SETTINGS} == SETTINGS
    assert EngineConfig.from_arguments("m", SETTINGS) == config
    assert not EngineConfig.from_arguments("m", {"enforce_eager": True}).compile
    for given in SPECULATIVE_CONFIGS:
        settings = {"speculative_config": given | {"num_speculative_tokens": 32}}
        parsed = EngineConfig.from_arguments("m", settings).speculative_config
        assert (parsed.method, parsed.adaptive) == (given["method"], given.get("adaptive", True))


def test_the_statistics(llama):
    settings = {"compile": False, "skip_tokenizer_init": True, "max_num_seqs": 2, "device": "cpu"}
    with LLM(llama.model, speculative_config=FOUR_DRAFTS, **settings) as llm:
        lora = LoRARequest("a", 1, llama.loras[0].lora_path)
        llm.generate(random_prompt(3), SamplingParams(logit_bias={7: 99}), lora_request=lora)
        counts, stats = llm.speculation_stats["a"], dataclasses.asdict(llm.compile_stats)
    assert 0 < counts.num_drafts < counts.num_accepted_tokens == counts.num_draft_tokens
    assert counts.rate == 1
    released = "traces pieces_compiled pieces_loaded graphs_captured fusions seconds cache_key"
    assert {*released.split()} <= stats.keys()


def test_the_passes_keep_their_names():
    assert [name for name in PASSES if name in PASS_NAMES] == PASS_NAMES


def parse(line):
    return vars(cli.build_parser().parse_args(line.split()))


@pytest.mark.parametrize("command", COMMANDS_WITH_SETTINGS)
def test_every_setting_is_a_flag(command):
    assert parse(f"{command} --enforce-eager")["enforce_eager"]
    for name, default in SETTINGS.items():
        flag = name.replace("_", "-")
        if isinstance(default, bool):
            assert [parse(f"{command} --{no}{flag}")[name] for no in ("", "no-")] == [True, False]
        else:
            assert parse(f"{command} --{flag} 1")[name] in (1, "1", ["1"])


@pytest.mark.parametrize(("command", "flags"), COMMANDS.items())
def test_each_commands_own_flags_and_their_defaults(command, flags):
    for flag in flags.split("; "):
        is_default = "=" in flag.split()[0]
        assert (parse(f"{command} {flag}") == parse(command)) == is_default, flag


def test_the_routes_fields_and_metrics(text_model, llama):  # noqa: F811
    speculation = str(FOUR_DRAFTS).replace("'", '"').lower()
    flags = ["--allow-runtime-lora-updating", "--max-num-seqs", 4]
    with serving(text_model, *flags, "--speculative-config", speculation) as server:
        adapter = {"lora_name": "a", "lora_path": str(llama.loras[0].lora_path)}
        assert server.post("load_lora_adapter", load_inplace=True, **adapter).status_code == 200
        for route, fields in ROUTE_FIELDS.items():
            answer = server.post(route, **SHARED_FIELDS | fields).json()
            assert {"id", "object", "created", "model", "choices", "usage"} <= answer.keys()
            assert answer["usage"]["completion_tokens"] == 8
        _, card = server.http.get("/v1/models").json()["data"]
        assert (card["id"], card["root"], card["parent"]) == ("a", adapter["lora_path"], "base")
        assert server.post("unload_lora_adapter", lora_name="a").status_code == 200
        error = server.post("unload_lora_adapter", lora_name="a").json()["error"]
        assert {"message", "type", "param", "code"} <= error.keys()
        assert server.http.get("/health").status_code == 200
        labels = dict(
            re.findall(r"(?m)^compiled_lora:(\w+){(.*)}", server.http.get("/metrics").text)
        )
    assert all('model_name="base"' in labels[name] for name in METRICS)
    assert 'finished_reason="length"' in labels["request_success_total"]
    assert all('lora_name="a"' in labels[name] for name in METRICS if "spec_decode" in name)
