"""The Dockerfile and the Kubernetes manifest: their commands run here, with no container."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from compiled_lora import cli
from compiled_lora.server.connections import DRAIN_SECONDS
from compiled_lora.server.run import bind
from tests.models import make_adapter, make_model
from tests.processes import finish, spawn
from tests.s3 import local_s3
from tests.server.conftest import wait_for
from tests.tiny_tokenizers import byte_level

ROOT = Path(__file__).parents[1]
DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
PROBES = [CONTAINER[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
SMALL = ["--device", "cpu", "--kv-cache-memory-bytes", 2**22]


def instructions(stage, keyword):
    """The arguments of a stage's instructions of one kind, after those that it inherits."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    _, *parts = re.split(r"(?m)^FROM (\S+) AS (\w+)$", text)
    stages = {parts[i + 1]: (parts[i], parts[i + 2]) for i in range(0, len(parts), 3)}
    if stage not in stages:
        return []
    parent, body = stages[stage]
    return instructions(parent, keyword) + re.findall(rf"(?m)^{keyword} (.*)", body)


def entrypoint(stage):
    program, *arguments = json.loads(instructions(stage, "ENTRYPOINT")[-1])
    assert program == "compiled-lora"
    return arguments


def image_environment(filesystem):
    """The image's variables, with their paths moved into a folder that stands for its root."""
    pairs = (pair.split("=") for line in instructions("server", "ENV") for pair in line.split())
    return {name: f"{filesystem}{value}" if value[0] == "/" else value for name, value in pairs}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_cache(environment):
    """Runs the last step of the build. Returns its exit status."""
    program = f"{shlex.quote(sys.executable)} -m compiled_lora"
    command = instructions("server", "RUN")[-1].replace("compiled-lora", program)
    return subprocess.run(command, shell=True, cwd=ROOT, env=os.environ | environment).returncode


def test_the_manifest_fits_the_image_and_the_server():
    options = cli.build_parser().parse_args(entrypoint("server") + CONTAINER["args"])
    (port,) = CONTAINER["ports"]
    assert options.host == "0.0.0.0"
    assert options.port == port["containerPort"] == int(*instructions("server", "EXPOSE"))
    assert POD["metadata"]["annotations"]["prometheus.io/port"] == str(options.port)
    assert {probe["httpGet"]["port"] for probe in PROBES} == {port["name"]}
    assert SERVICE["spec"]["ports"][0]["targetPort"] == port["name"]
    assert SERVICE["spec"]["selector"].items() <= POD["metadata"]["labels"].items()
    assert (
        POD["spec"]["securityContext"]["runAsUser"] == int(instructions("server", "USER")[-1]) > 0
    )
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["spec"]["terminationGracePeriodSeconds"] > int(pause) + DRAIN_SECONDS


def test_the_build_is_sent_all_that_it_copies():
    copied = {
        source
        for line in instructions("server", "COPY")
        for source in line.split()[:-1]
        if not source.startswith("--")
    }
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert [source for source in copied - {"build/cache"} if not (ROOT / source).exists()] == []
    links = {
        path.resolve().name for path in (ROOT / "compiled_lora").iterdir() if path.is_symlink()
    }
    assert links <= copied


@pytest.fixture
def model(tmp_path):
    folder = make_model(tmp_path / "model", num_hidden_layers=1)
    byte_level().save_pretrained(folder)
    return folder


@pytest.mark.long
def test_the_baked_cache_gives_the_pod_a_warm_start(model, tmp_path):
    builder, image = (image_environment(tmp_path / name) for name in ("builder", "image"))
    assert check_cache(builder) != 0
    (config_only := tmp_path / "config only").mkdir()
    shutil.copy(model / "config.json", config_only)

    def warm_up(environment):
        command = ["-m", "compiled_lora", *entrypoint("warmup"), config_only, *SMALL, "--json"]
        return json.loads(finish(spawn(*command, **environment)))

    assert warm_up(builder)["pieces_compiled"] > 0
    cache = Path(image["COMPILED_LORA_CACHE_DIR"])
    shutil.copytree(builder["COMPILED_LORA_CACHE_DIR"], cache)
    shutil.rmtree(tmp_path / "builder")
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o555)  # what root's 755 is to the server's user
    baked = contents(cache)
    assert check_cache(image) == 0

    image |= {"CC": "/bin/false", "CXX": "/bin/false", "VLLM_API_KEY": "key"}
    image |= {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "image/tmp/inductor"}
    assert warm_up(image)["pieces_compiled"] == 0
    with bind("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    with local_s3() as s3, contextlib.ExitStack() as cleanup:
        s3.upload(make_adapter(model, tmp_path / "sql", target_modules=["q_proj"]), "adapters/sql")
        flags = [flag.replace("s3://my-bucket", s3.url) for flag in CONTAINER["args"][1:]]
        flags += ["--host", "127.0.0.1", "--port", port, *SMALL]
        pod = spawn("-m", "compiled_lora", *entrypoint("server"), model, *flags, **image)
        cleanup.callback(pod.kill)
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)

        def has_started():
            assert pod.poll() is None, pod.stderr.read()
            with contextlib.suppress(httpx.ConnectError):
                return http.get(PROBES[0]["httpGet"]["path"]).is_success

        wait_for(has_started, 120)
        paths = [probe["httpGet"]["path"] for probe in PROBES]
        paths.append(POD["metadata"]["annotations"]["prometheus.io/path"])
        assert [http.get(path).status_code for path in paths] == [200] * 4
        health_check = instructions("server", "HEALTHCHECK")[-1].partition("CMD")[2]
        finish(spawn(*json.loads(health_check.replace(":8000", f":{port}"))[1:]))
        request = {"json": {"model": "sql", "prompt": "hi"}}
        assert http.post("/v1/completions", **request).status_code == 401
        key = {"Authorization": "Bearer key"}
        assert http.post("/v1/completions", headers=key, **request).status_code == 200
        pod.terminate()
        log = pod.communicate(timeout=60)[1]
    assert (pod.returncode, "compile cache miss" in log) == (0, False)
    assert contents(cache) == baked
