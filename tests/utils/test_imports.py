import importlib.metadata
import sys
from unittest import mock

import pytest

from compiled_lora.utils import imports


@pytest.fixture
def slow(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("other = 2\ndef double(x): return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_UNUSED", {"slow_module": "double"})
    yield
    sys.modules.pop("slow_module", None)


def test_an_unused_function_is_imported_when_it_is_called(slow):
    with imports.fast_imports():
        from slow_module import double
    assert "slow_module" not in sys.modules
    assert double(4) == 8


def test_any_other_name_comes_from_the_real_module(slow):
    with imports.fast_imports():
        from slow_module import other
    assert other == sys.modules["slow_module"].other == 2


def test_the_installed_files_are_searched_only_for_a_package_without_a_namesake(monkeypatch):
    search = mock.Mock(return_value={"yaml": ["PyYAML"], "torch": ["torch", "torch-plugin"]})
    monkeypatch.setattr(importlib.metadata, "packages_distributions", search)
    with imports.fast_imports():
        found = importlib.metadata.packages_distributions()
        assert found.get("torch") == ["torch"]
        assert not search.called
        assert (found.get("yaml"), found.get("not_installed")) == (["PyYAML"], None)
    assert found == search.return_value
    assert importlib.metadata.packages_distributions is search
    assert search.call_count == 1
