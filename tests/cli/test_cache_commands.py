"""`warmup`, `cache` and `dump`."""

import json
import logging
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

from compiled_lora.cli import main
from compiled_lora.compiler.dump import Dump
from tests.models import make_model


@pytest.fixture
def cache(llama, tmp_path, monkeypatch):
    """A cache that holds the tiny Llama's entry alone. Returns that entry."""
    key = llama.engine(True).compile_stats.cache_key
    shared = Path(os.environ["COMPILED_LORA_CACHE_DIR"], "v1", key)
    monkeypatch.setenv("COMPILED_LORA_CACHE_DIR", str(tmp_path / "cache"))
    return shutil.copytree(shared, tmp_path / "cache" / "v1" / key)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            assert stop.code == status  # noqa: PT017
        else:
            assert status == 0
        return capsys.readouterr().out

    return run


def test_warmup_needs_no_weights_and_its_phases_add_up(llama, cache, run, tmp_path):
    shutil.copy(llama.model / "config.json", tmp_path)
    arguments = ("warmup", tmp_path, "--load-format", "dummy", "--device", "cpu")
    report = json.loads(run(*arguments, "--json"))
    assert (report["cache_key"], report["pieces_loaded"]) == (cache.name, 4)
    assert sum(report["seconds"].values()) == pytest.approx(report["total_seconds"])
    assert 0 <= report["seconds"]["other"] < 1
    *table, pieces, _ = run(*arguments).splitlines()
    assert pieces == "0 pieces compiled and 4 loaded"
    assert len({row.index(".") for row in table}) == 1


def test_32_layers_compile_as_many_pieces_as_3(run, tmp_path):
    model = make_model(tmp_path / "deep", num_hidden_layers=32)
    report = json.loads(run("warmup", model, "--device", "cpu", "--json"))
    assert (report["traces"], report["pieces_compiled"]) == (1, 4)


def test_explain(llama, cache, run):
    explain = ("cache", "explain", llama.model, "--device", "cpu")
    assert run(*explain) == f"hit: it would load compiled code from {cache.parents[1]}\n"
    assert "enable_lora is False here and True there" in run(*explain, "--no-enable-lora", status=1)
    wider = run(*explain, "--hf-overrides", '{"intermediate_size": 128}', status=1)
    assert wider == (
        "miss: against the nearest entry, config.intermediate_size is 128 here and 112 there; "
        "weight shapes changed\n"
    )


def test_list_verify_and_prune(cache, run):
    assert "llama, 3 layers, float32" in run("cache", "list")
    assert f"{cache.name}  ok" in run("cache", "verify")
    assert "removed 0 entries" in run("cache", "prune")
    (cache / "plan.json").write_text("{}")
    cache.with_name(f"{cache.name}.partial-left").mkdir()
    assert "plan.json does not match its checksum" in run("cache", "verify", status=1)
    assert "removed 1 entry (" in run("cache", "prune")
    assert [path.suffix for path in cache.parent.iterdir()] == [".lock"]


def test_a_command_leaves_logging_as_it_was(run):
    run("cache", "list")
    logger = logging.getLogger("compiled_lora")
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)


def test_prune_by_age(cache, run):
    os.utime(cache, (time.time() - 3 * 86_400,) * 2)
    assert "removed 0 entries" in run("cache", "prune", "--unused-days", 4)
    assert "removed 1 entry (" in run("cache", "prune", "--unused-days", 2)


def test_dump_works_with_a_warm_cache(llama, cache, run, tmp_path):
    out = tmp_path / "dump"
    assert "README.md" in run("dump", llama.model, "--device", "cpu", "--out", out)
    index = (out / "README.md").read_text()
    assert "`fuse_expand` made 7 rewrites" in index
    assert "made 1 rewrite." in index
    assert "o_proj.weight.values`) alone: no other linear reads its input" in index
    piece = out / "pieces" / "body1"
    assert "lora_expand" in next(piece.glob("*fuse_expand.before.py")).read_text()
    assert "lora_expand" not in next(piece.glob("*fuse_expand.after.py")).read_text()
    assert "compiled_lora.fused_linear" in (piece / "kernels.py").read_text()
    assert (out / "graphs" / "body.split.txt").read_text().count("= paged_attention(") == 3
    bytecode = next(out.glob("bytecode/*_call_layer.py")).read_text()
    depyf_lags = sys.version_info >= (3, 13) and "depyf could not decompile" in bytecode
    assert ("RETURN_VALUE" if depyf_lags else "def _call_layer") in bytecode


def test_a_dump_without_depyf_lists_the_bytecode_and_names_the_extra(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "depyf", None)
    with Dump(tmp_path).bytecode():
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert "depyf is missing: run `pip install 'compiled-lora[dump]'`" in caplog.text
    assert "RETURN_VALUE" in next(tmp_path.glob("bytecode/*.py")).read_text()
