"""Other people's clients, unchanged, against a real server. `make test-clients` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from compiled_lora import LLM, SamplingParams
from tests.models import REAL_MODEL
from tests.server.conftest import KEY, serving
from tests.server.scripted import ANSWER

BIN = Path(__file__).parents[2] / ".venv-clients" / "bin"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BIN.exists(), reason="make test-clients")]

LANGCHAIN = """
import sys
import pydantic
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

def weather(city: str) -> str:
    "Gives a city's weather."
    print("called with", city)
    return "sunny"

class Verdict(pydantic.BaseModel):
    "Whether it is sunny."
    is_sunny: bool

for responses in (False, True):
    for streaming in (False, True):
        model = ChatOpenAI(model=sys.argv[1], use_responses_api=responses, streaming=streaming)
        result = create_agent(model, [weather]).invoke({"messages": [("user", "How is Oslo?")]})
        print(result["messages"][-1].text)
for method in ("json_schema", "function_calling"):
    structured = ChatOpenAI(model="qwen2_5").with_structured_output(Verdict, method=method)
    assert isinstance(structured.invoke("Is it."), Verdict)
"""

AGENTS = """
import asyncio, sys, typing
import agents

@agents.function_tool  # which is strict, so the schema decides what the script does not
def weather(city: typing.Literal["Oslo"]) -> str:
    "Gives a city's weather."
    print("called with", city)
    return "sunny"

async def main():
    agent = agents.Agent(name="a", instructions="Be brief.", model=sys.argv[1], tools=[weather])
    for api in ("responses", "chat_completions"):
        agents.set_default_openai_api(api)
        print((await agents.Runner.run(agent, "How is Oslo?")).final_output)
        streamed = agents.Runner.run_streamed(agent, "How is Oslo?")
        async for _ in streamed.stream_events():
            pass
        print(streamed.final_output)

asyncio.run(main())
"""

TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/questions.jsonl}}}}
test_split: test
doc_to_text: "The capital of {{{{country}}}} is"
"""
KINDS = {
    "choosing": "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: 0\n"
    "metric_list: [{metric: acc}]",
    "writing": "output_type: generate_until\ndoc_to_target: ' {{choices[0]}}'\n"
    "generation_kwargs: {until: [.], max_gen_toks: 8}\nmetric_list: [{metric: exact_match}]",
}


def run(server, program, *arguments):
    """What a client printed. It reports to nobody, and must succeed."""
    environment = os.environ | {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{server.url}/v1"}
    environment |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    environment |= {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [BIN / program, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def real():
    flags = ["--lora-modules", "pirate=examples/pirate", "--max-model-len", 1024]
    with serving(REAL_MODEL, *flags, "--kv-cache-memory-bytes", 2**28) as server:
        yield server


@pytest.mark.parametrize("family", ["qwen3", "llama3_1"])
@pytest.mark.parametrize("program", [LANGCHAIN, AGENTS], ids=["LangChain", "Agents SDK"])
def test_an_agent_calls_its_tool(scripted, program, family):
    printed = run(scripted, "python", "-c", program, family)
    assert printed.splitlines() == ["called with Oslo", ANSWER] * 4


@pytest.mark.parametrize("tokenizer", [f"tokenizer={REAL_MODEL}", "tokenizer_backend=remote"])
def test_lm_eval_gets_the_engines_numbers(real, tmp_path, tokenizer):
    questions = [("France", ["Paris", "Rome"]), ("Italy", ["Rome", "Oslo"])]
    rows = (json.dumps({"country": country, "choices": choices}) for country, choices in questions)
    (tmp_path / "questions.jsonl").write_text("\n".join(rows))
    for name, kind in KINDS.items():
        (tmp_path / f"{name}.yaml").write_text(TASK.format(name=name, folder=tmp_path) + kind)
    settings = f"model=base,base_url={real.url}/v1/completions,auth_token={KEY},{tokenizer}"
    flags = ["--model", "local-completions", "--model_args", settings, "--tasks", ",".join(KINDS)]
    flags += ["--include_path", tmp_path, "--output_path", tmp_path / "out", "--log_samples"]
    run(real, "lm_eval", *flags)

    def first_sample(task):
        (path,) = tmp_path.rglob(f"samples_{task}*")
        return json.loads(path.read_text().splitlines()[0])["filtered_resps"][0]

    with LLM(REAL_MODEL, compile=False, device="cpu", max_model_len=1024) as llm:
        params = SamplingParams(temperature=0, max_tokens=8, stop=".", logprobs=0)
        (answer,) = llm.generate("The capital of France is", params)[0].outputs
    assert first_sample("writing") == answer.text == " Paris"
    (expected,) = answer.logprobs[0].values()
    assert float(first_sample("choosing")[0]) == pytest.approx(expected.logprob, abs=1e-3)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/responses"])
def test_guidellm_has_no_errors(real, tmp_path, route):
    target = f"target={real.url},model=pirate,api_key={KEY}"
    options = {
        "backend": f"openai_http,{target},request_format={route}",
        "profile": "concurrent,streams=2",
        "constraint": "max_requests,count=6",
        "tokenizer": f"huggingface_auto,model={REAL_MODEL}",
        "data": "synthetic_text,prompt_tokens=16,output_tokens=8",
        "output": f"json,path={tmp_path / 'report.json'}",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    run(real, "guidellm", "run", *flags, "--disable-console-interactive")
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (6, 0)
    assert benchmark["metrics"]["output_token_count"]["successful"]["mean"] == 8
