"""Two replicas on a local Ray cluster."""

import re
import shutil
import time

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from compiled_lora import SamplingParams
from tests.distributed.conftest import is_running
from tests.processes import spawn
from tests.server.conftest import serving

pytestmark = pytest.mark.slow
PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def server(text_model, tiny, tmp_path_factory):
    pytest.importorskip("ray")
    root = tmp_path_factory.mktemp("root")
    for lora in tiny().loras:
        shutil.copytree(lora.lora_path, root / lora.lora_name)
    flags = ["--replicas", 2, "--compile", "--lora-root", root, "--allow-runtime-lora-updating"]
    flags += ["--lora-modules", f"fixed={tiny().loras[1].lora_path}"]
    with serving(text_model, *flags) as server:
        yield server
        children = psutil.Process(server.process.pid).children(recursive=True)
    assert server.process.returncode == 0
    psutil.wait_procs(children, timeout=10)
    assert not [child.cmdline() for child in children if is_running(child)]


def by_replica(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {s.labels["replica"]: s.value for s in samples if s.name == f"compiled_lora:{name}"}


def answer(server, model, **options):
    options = {"max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}} | options
    return server.client.completions.create(model=model, prompt=PROMPT, **options)


def text(server, model):
    return answer(server, model).choices[0].text


@pytest.fixture
def expected(offline, llama):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    loras = {lora.lora_name: lora for lora in llama.loras} | {"base": None, "fixed": llama.loras[1]}
    prompts = [{"prompt_token_ids": PROMPT}] * len(loras)
    outputs = offline.generate(prompts, params, lora_request=[*loras.values()])
    return {name: output.outputs[0].text for name, output in zip(loras, outputs, strict=True)}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_requests_go_to_the_replica_that_holds_their_adapter(server, expected):
    for name in expected.keys() - {"base"}:
        assert text(server, name) == expected[name]
        time.sleep(1)  # until the router has heard
        before = by_replica(server, "generation_tokens_total")
        assert {text(server, name) for _ in range(10)} == {expected[name]}
        after = by_replica(server, "generation_tokens_total")
        assert sorted(after[replica] - before[replica] for replica in before) == [0, 80]
    assert sum(by_replica(server, "lora_adapters").values()) == 2 + 4


def test_the_routes_are_those_of_one_server(server, expected):
    def load(path, **options):
        return server.post("load_lora_adapter", lora_name="x", lora_path=path, **options)

    assert (
        "".join(c.choices[0].text for c in answer(server, "base", stream=True)) == expected["base"]
    )
    assert [load(path).status_code for path in ("..", "r8", "r8")] == [404, 200, 400]
    assert text(server, "x") == expected["r8"]
    assert load("r1-qk", load_inplace=True).status_code == 200
    assert text(server, "x") == expected["r1-qk"]
    assert "x" in [card.id for card in server.client.models.list()]
    assert server.post("unload_lora_adapter", lora_name="x").status_code == 200
    with pytest.raises(openai.NotFoundError):
        text(server, "x")
    assert server.post("completions", model="base", prompt=[999]).status_code == 400
    assert server.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401

    with answer(server, "r8", stream=True, max_tokens=500, n=16, temperature=1) as stream:
        next(stream)
    wait_for(lambda: not any(by_replica(server, "num_requests_running").values()), 5)
    assert sum(by_replica(server, "generation_tokens_total").values()) < 16 * 500


def test_a_lost_replica_is_replaced_warm_while_the_other_serves(server, expected):
    assert server.post("load_lora_adapter", lora_name="y", lora_path="r8").status_code == 200
    expected["y"], before = expected["r8"], by_replica(server, "lora_adapters").keys()
    children = psutil.Process(server.process.pid).children(recursive=True)
    victim = next(child for child in children if re.search(r":Replica\b", str(child.cmdline())))
    victim.kill()
    wait_for(lambda: not is_running(victim))
    assert {name: text(server, name) for name in expected} == expected
    wait_for(lambda: len(by_replica(server, "lora_adapters")) == 2)
    assert len(by_replica(server, "lora_adapters").keys() & before) == 1
    assert {name: text(server, name) for name in expected} == expected
    assert "".join(server.log).count("compile cache miss") <= 1


def test_replicas_that_cannot_start_say_why():
    pytest.importorskip("ray")
    process = spawn("-m", "compiled_lora", "serve", "./nowhere", "--replicas", 2, "--port", 0)
    errors = process.communicate(timeout=120)[1]
    assert "error: the replicas did not start: cannot load the model './nowhere'" in errors
