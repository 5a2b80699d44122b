"""Launch lines that others have published for vLLM, less the command's name.

The sources are vLLM 0.36's docs and Helm chart, vllm-project/production-stack and kserve/kserve.
Where one is a template, the line is what it renders to.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

from compiled_lora.api.speculative_config import SpeculativeConfig
from compiled_lora.cli import main
from compiled_lora.server.config import Tls
from tests.cli.launching import configs
from tests.server.conftest import serving, text_model  # noqa: F401


class Line(NamedTuple):
    text: str
    expected: dict
    hints: tuple = ()
    """The flags that get a line in the log."""


LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
SPIDER = "jeeejeee/llama32-3b-text2sql-spider"
LINES = {
    "vLLM's examples/deployment/chart-helm/values.yaml": Line(
        "serve /data/ --served-model-name opt-125m --enforce-eager --dtype bfloat16 "
        "--block-size 16 --host 0.0.0.0 --port 8000",
        {"model_names": ["opt-125m"], "compile": False, "dtype": "bfloat16", "host": "0.0.0.0"},
        ("--block-size",),
    ),
    "vLLM's docs/deployment/k8s.md": Line(
        "serve mistralai/Mistral-7B-Instruct-v0.3 --trust-remote-code --enable-chunked-prefill "
        "--max-num-batched-tokens 1024",
        {"trust_remote_code": True, "max_num_batched_tokens": 1024},
    ),
    "vLLM's docs/features/lora.md": Line(
        f"serve meta-llama/Llama-3.2-3B-Instruct --enable-lora --lora-modules sql-lora={SPIDER}",
        {"adapters": {"sql-lora": SPIDER}},
    ),
    "vLLM's docs/features/lora.md, on experts": Line(
        "serve model --enable-lora --max-lora-rank 16 --max-expert-lora-rank 4",
        {"max_lora_rank": 16},
        ("--max-expert-lora-rank",),
    ),
    "vLLM's docs/features/tool_calling.md": Line(
        f"serve {LLAMA} --enable-auto-tool-choice --tool-call-parser llama3_json "
        "--chat-template examples/tool_chat_template_llama3.1_json.jinja",
        {"tool_call_parser": "llama3_json", "chat_template": "{{ messages }}"},
    ),
    "vLLM's docs/features/reasoning_outputs.md": Line(
        "serve Qwen/Qwen3-8B --reasoning-parser qwen3 "
        """--default-chat-template-kwargs '{"enable_thinking": false}'""",
        {"reasoning_parser": "qwen3", "chat_template_kwargs": {"enable_thinking": False}},
    ),
    "vLLM's docs/serving/integrations/claude_code.md": Line(
        "serve openai/gpt-oss-120b --served-model-name my-model --enable-auto-tool-choice "
        "--tool-call-parser openai",
        {"model_names": ["my-model"], "tool_call_parser": "openai"},
    ),
    "vLLM's docs/features/context_extension.md": Line(
        """serve Qwen/Qwen3-0.6B --hf-overrides '{"rope_parameters": {"factor": 4.0, """
        '"original_max_position_embeddings": 32768, "rope_theta": 1000000, "rope_type": "yarn"}}'
        "' --max-model-len 131072",
        {"max_model_len": 131072},
    ),
    "vLLM's docs/features/speculative_decoding/README.md": Line(
        """serve target --speculative-config '{\n"method": "draft_model",\n"model": "draft",\n"""
        """"num_speculative_tokens": 5\n}'""",
        {
            "speculative_config": SpeculativeConfig(
                method="draft_model", model="draft", num_speculative_tokens=5
            )
        },
    ),
    "vLLM's docs/design/fusions.md": Line(
        f"serve {LLAMA} -O2 -cc.pass_config.fuse_allreduce_rms=False",
        {"compile": True},
        ("--compilation-config",),
    ),
    "vLLM's docs/design/optimization_levels.md": Line(
        "serve RedHatAI/Llama-3.2-1B-FP8 -O1", {"compile": True}, ("--optimization-level",)
    ),
    "vLLM's docs/design/attention_backends.md": Line(
        "serve model --attention-config.backend FLASH_ATTN",
        {"model": "model"},
        ("--attention-config",),
    ),
    "vLLM's docs/cli/README.md": Line(
        "run-batch -i examples/features/openai_batch/openai_example_batch.jsonl -o results.jsonl "
        "--model meta-llama/Meta-Llama-3-8B-Instruct",
        {"model": "meta-llama/Meta-Llama-3-8B-Instruct"},
    ),
    "production-stack's tutorials/assets/values-02-basic-config.yaml": Line(
        f"serve {LLAMA} --host 0.0.0.0 --port 8000 --no-enable-chunked-prefill "
        "--no-enable-prefix-caching --max-model-len 4096 --dtype bfloat16 --disable-log-requests "
        "--gpu-memory-utilization 0.8",
        {"enable_prefix_caching": False, "max_model_len": 4096, "gpu_memory_utilization": 0.8},
        ("--enable-chunked-prefill",),
    ),
    "production-stack's helm/templates/deployment-vllm-multi.yaml": Line(
        f"serve {LLAMA} --host 0.0.0.0 --port 8000 --enable-lora --enable-auto-tool-choice "
        "--tool-call-parser llama3_json --enable-chunked-prefill --enable-prefix-caching "
        "--tensor-parallel-size 1 --max-num-seqs 32 --gpu_memory_utilization 0.95 --max_loras 4",
        {"gpu_memory_utilization": 0.95, "max_loras": 4, "max_num_seqs": 32},
    ),
    "TRL's trl/generation/vllm_client.py": Line(
        """serve Qwen/Qwen2.5-7B --weight-transfer-config '{"backend": "nccl"}' """
        "--logprobs-mode processed_logprobs",
        {"logprobs_mode": "processed_logprobs"},
        ("--weight-transfer-config",),
    ),
    "KServe's config/runtimes/kserve-vllmserver.yaml": Line(
        "serve --port=8080 --served-model-name=llm --model=/mnt/models",
        {"model": "/mnt/models", "model_names": ["llm"], "port": 8080},
    ),
    "KServe's config/llmisvcconfig/config-llm-template.yaml": Line(
        "serve /mnt/models --served-model-name llm --port 8000 --disable-log-requests "
        "--enable-ssl-refresh --ssl-certfile /etc/ssl/certs/tls.crt "
        "--ssl-keyfile /etc/ssl/certs/tls.key",
        {"tls": Tls("/etc/ssl/certs/tls.crt", "/etc/ssl/certs/tls.key", refreshes=True)},
    ),
}
REFUSED = {
    "vLLM's docs/deployment/k8s.md": (
        "serve mistralai/Mistral-7B-Instruct-v0.3 --grpc --port 50051 --trust-remote-code",
        "--grpc",
    ),
    "vLLM's docs/features/lora.md": (
        "serve model --enable-lora --lora-target-modules o_proj qkv_proj down_proj",
        "--lora-target-modules",
    ),
    "vLLM's docs/features/quantization/online.md": (
        "serve openai/gpt-oss-20b --quantization-config.moe.activation mxfp8",
        "--quantization-config",
    ),
    "production-stack's helm/templates/deployment-vllm-multi.yaml": (
        f"serve {LLAMA} --host 0.0.0.0 --port 8000 --no-enable-prefix-caching "
        """--kv-transfer-config '{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}'""",
        "--kv-transfer-config",
    ),
}


def hints_in(log):
    return tuple(re.findall(r"(--\S+) has no effect", log))


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_a_line_is_accepted(line, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("examples").mkdir()
    Path("examples/tool_chat_template_llama3.1_json.jinja").write_text("{{ messages }}")
    assert configs(line.text).pick(line.expected) == line.expected
    assert hints_in(caplog.text) == line.hints


@pytest.mark.parametrize(("line", "flag"), REFUSED.values(), ids=REFUSED)
def test_a_line_that_needs_what_we_lack_is_refused_by_name(line, flag, monkeypatch):
    monkeypatch.delattr("compiled_lora.server.run.serve")
    with pytest.raises(SystemExit, match=f"^error: {flag} is not supported: [^\n]+$"):
        main(shlex.split(line))


@pytest.mark.parametrize("source", ["chart-helm", "kserve-vllmserver"])
def test_a_line_starts_a_server(source, text_model):  # noqa: F811
    (line,) = (line for name, line in LINES.items() if source in name)
    words = shlex.split(re.sub("/data/|/mnt/models", str(text_model), line.text))
    (model,) = (word for word in words if str(text_model) in word)
    flags = [word for word in words[1:] if word != model]
    with serving(model, *flags, "--host", "127.0.0.1", "--port", 0) as server:
        (name,) = line.expected["model_names"]
        answer = server.post("completions", model=name, prompt="hi", max_tokens=2, ignore_eos=True)
    assert answer.json()["usage"]["completion_tokens"] == 2
    assert hints_in("".join(server.log)) == line.hints
