import importlib.util
import os
import py_compile
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from compiled_lora.utils import bytecode


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The one file of a package that has no bytecode, on a host with many cores."""
    (tmp_path / "big_package").mkdir()
    (source := tmp_path / "big_package/__init__.py").write_text("x = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    monkeypatch.setattr(bytecode, "_PACKAGES", ("big_package", "not_installed"))
    monkeypatch.setattr(bytecode, "_MIN_CORES", 2)
    monkeypatch.setattr(bytecode, "count_cores", lambda: 2)
    return source


def compilers():
    return [child for child in psutil.Process().children() if "compileall" in child.cmdline()]


@pytest.mark.parametrize("may_write", [True, False])
def test_bytecode_appears_where_an_import_looks_and_only_where_it_may(
    source, monkeypatch, may_write
):
    monkeypatch.setattr(sys, "dont_write_bytecode", not may_write)
    with bytecode.compiling_in_background():
        compiled = Path(importlib.util.cache_from_source(source))
        deadline = time.monotonic() + 120
        while not compiled.exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert (source.parent / "__pycache__").exists() == may_write
    assert sys.pycache_prefix is None
    assert "PYTHONPYCACHEPREFIX" not in os.environ
    assert not compilers()


@pytest.mark.parametrize("reason", ["few cores", "bytecode"])
def test_nothing_starts_without_need(source, monkeypatch, reason):
    if reason == "few cores":
        monkeypatch.setattr(bytecode, "count_cores", lambda: 1)
    else:
        py_compile.compile(source)
    monkeypatch.setattr(subprocess, "Popen", None)
    with bytecode.compiling_in_background():
        assert sys.pycache_prefix is None
