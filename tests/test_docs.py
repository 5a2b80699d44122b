import dataclasses
import functools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import compiled_lora
from compiled_lora import AsyncLLM, SamplingParams, cli
from compiled_lora.api.config import EngineConfig
from compiled_lora.passes import PASSES
from tests.conftest import CPU
from tests.models import random_prompt

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    base, pirate = capsys.readouterr().out.splitlines()[:2]
    assert "Paris" in base
    assert pirate != base


def examples(language):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [(page.stem, code) for page in pages for code in pattern.findall(page.read_text())]


def test_the_other_pages_examples_run(llama, eager, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for lora, path in zip(llama.loras, ("adapters/sql", "org/tone"), strict=False):
        shutil.copytree(lora.lora_path, path)
    names = vars(compiled_lora) | {"llm": llama.engine(), "model": llama.model}
    names |= {"LLM": lambda _, **settings: eager(max_num_seqs=8, **settings)}
    names |= {"AsyncLLM": functools.partial(AsyncLLM, compile=False, **CPU)}
    names |= {"prompts": [random_prompt(3)] * 3, "torch": torch}
    names |= {"x": torch.ones(2, 8), "indices": torch.tensor([0, -1])}
    names |= {"weight": torch.ones(4, 8), "router_weight": torch.ones(3, 8)}
    names |= {"lora_a": torch.ones(1, 2, 8), "lora_b": torch.ones(1, 4, 2)}
    for _, code in examples("python")[1:]:
        exec(code, names)
    assert names["y"][:, 0].tolist() == [24, 8]
    assert len(examples("python")) > 3


def test_every_command_in_the_docs_parses():
    lines = [line for _, code in examples("sh") for line in code.replace("\\\n", "").splitlines()]
    found = [re.search(r"(?:^compiled-lora|-m compiled_lora) (.*)", line) for line in lines]
    commands = [shlex.split(match[1], comments=True) for match in found if match]
    assert len([cli.build_parser().parse_args(command) for command in commands]) >= 10


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / path if path else page).read_text().lower()
            headings = (re.sub(r"[^\w -]", "", h) for h in re.findall(r"(?m)^#+ (.*)", text))
            assert anchor in {"", *(h.replace(" ", "-") for h in headings)}, (page.name, path)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_every_file_that_a_guide_names_exists(page):
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / page).read_text())
    tracked = [
        p
        for top in ("compiled_lora", "ops", "passes", "tests", "tools")
        for p in (ROOT / top).rglob("*")
    ]
    found = [f"{path}/" if path.is_dir() else str(path) for path in (*ROOT.iterdir(), *tracked)]
    assert len(paths) > 5
    assert [path for path in paths if not any(f.endswith(f"/{path}") for f in found)] == []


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
