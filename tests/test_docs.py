import dataclasses
import re
from pathlib import Path

import pytest

from compiled_lora import SamplingParams
from compiled_lora.config import EngineConfig
from compiled_lora.passes import PASSES

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    base, pirate = capsys.readouterr().out.splitlines()[:2]
    assert "Paris" in base
    assert pirate != base


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", [field.name for field in dataclasses.fields(EngineConfig)]),
        ("api.md", [field.name for field in dataclasses.fields(SamplingParams)]),
        ("debugging.md", list(PASSES)),
    ],
)
def test_every_name_is_documented(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
