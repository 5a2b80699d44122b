"""A compile cache that the release a7b6e3f wrote opens in this one, and stays whole.

`cache-a7b6e3f.tar.xz` holds a model's config, and the cache that this command made from it:

    compiled-lora warmup model --load-format dummy --device cpu --cache-dir cache
"""

import json
import subprocess
from pathlib import Path

import pytest

from compiled_lora import LLM
from compiled_lora.cli import main
from compiled_lora.compiler.cache import Cache
from tests.models import random_prompt, scored

ARCHIVE = Path(__file__).with_name("cache-a7b6e3f.tar.xz")
KEY = "5bcbdfc881021f1481c28df7cdb521d8"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def released(tmp_path):
    subprocess.run(["tar", "--no-same-owner", "-xf", ARCHIVE, "-C", tmp_path], check=True)
    return tmp_path


def test_the_commands_read_it_and_prune_keeps_it(released, capsys):
    cache = released / "cache"
    before = contents(cache)
    for action in ("list", "verify", "prune"):
        main(["cache", action, "--cache-dir", str(cache)])
    printed = capsys.readouterr().out
    assert "llama, 1 layers, float32" in printed
    assert f"{KEY}  ok" in printed
    assert "removed 0 entries" in printed
    assert contents(cache) == before
    assert json.loads(Cache(cache).read(KEY)["plan.json"])["fusions"]["fuse_expand"] == 8


def test_a_start_builds_its_own_entry_beside_it(released):
    cache = released / "cache"
    before = contents(cache / "v1" / KEY)
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu"}
    answers = []
    for compile in (True, False):
        with LLM(released / "model", cache_dir=cache, compile=compile, **settings) as llm:
            (output,) = llm.generate(random_prompt(9, vocab=64), scored(), use_tqdm=False)
            answers.append(output.outputs[0].cumulative_logprob)
            if compile:
                stats = llm.compile_stats
    assert answers[0] == pytest.approx(answers[1], abs=1e-4)
    assert (stats.pieces_compiled, stats.pieces_loaded) == (3, 0)
    assert {entry.key for entry in Cache(cache).entries()} == {KEY, stats.cache_key}
    assert contents(cache / "v1" / KEY) == before
