"""A user's usual mistakes: each gets one message that says what to do, and breaks nothing."""

import json
import signal
import time
from unittest import mock

import pytest
import torch

from compiled_lora import LLM, ConfigError
from compiled_lora.runner import startup
from tests.processes import spawn


def test_a_wrong_model(llama, tmp_path):
    for name, advice in (
        ("./nowhere", "there is no such folder.*check the name"),
        (tmp_path, "has no config.json"),
        (llama.loras[0].lora_path, "it is an adapter: name its base model"),
    ):
        with pytest.raises(ConfigError, match=advice):
            LLM(name)


def test_weights_larger_than_the_memory(llama, tmp_path):
    config = json.loads((llama.model / "config.json").read_text()) | {"intermediate_size": 2**32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=r"the weights take 9216 GiB .* choose a smaller model"):
        LLM(tmp_path, device="cpu", load_format="dummy", skip_tokenizer_init=True)


def test_a_kv_cache_larger_than_the_memory(eager):
    with pytest.raises(ConfigError, match=r"left after the weights: lower them$"):
        eager(kv_cache_memory_bytes=2**50)


def test_an_allocation_that_fails(eager):
    with (
        mock.patch.object(startup, "ModelRunner", side_effect=lambda *_, **__: torch.empty(2**50)),
        pytest.raises(ConfigError, match="too little memory: choose"),
    ):
        eager()


def warm_up(llama, cache, **environment):
    """As the installed script runs it. `python -m` dies of a Ctrl-C that came inside an `exec`."""
    flags = ("--device", "cpu", "--cache-dir", cache)
    script = "from compiled_lora.cli import main; main()"
    return spawn("-c", script, "warmup", llama.model, *flags, **environment)


def test_no_compiler(llama, tmp_path):
    _, log = warm_up(llama, tmp_path, CXX="/nowhere/g++").communicate()
    assert log.endswith("install g++, or pass compile=False (--no-compile)\n")
    assert "Traceback" not in log


@pytest.mark.long
def test_ctrl_c_during_a_compile(llama, tmp_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    process = warm_up(llama, tmp_path)
    signal.signal(signal.SIGINT, before)
    next(line for line in process.stderr if line == "compile ...\n")
    time.sleep(2)
    process.send_signal(signal.SIGINT)
    _, log = process.communicate(timeout=30)
    assert process.returncode == 130
    assert log.endswith("interrupted\n")
    assert "Traceback" not in log
    assert [path.suffix for path in tmp_path.glob("*/*")] in ([], [".lock"])
