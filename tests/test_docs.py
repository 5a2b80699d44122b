import dataclasses
import functools
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
import torch

import compiled_lora
from compiled_lora import AsyncLLM, SamplingParams, cli
from compiled_lora.api.config import EngineConfig
from compiled_lora.passes import PASSES
from tests.conftest import CPU
from tests.models import random_prompt
from tests.pages import GUIDES, ROOT, blocks

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE = [page for page in sorted(ROOT.glob("docs/*.md")) if page not in GUIDES]


@pytest.mark.long
def test_the_readmes_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = examples("python", [ROOT / "README.md"])
    exec(example, {})
    base, pirate = capsys.readouterr().out.splitlines()[:2]
    assert "Paris" in base
    assert pirate != base


def examples(language, pages):
    found = (block for page in pages for block in blocks(page.read_text()))
    return [block.code for block in found if block.language == language]


def test_the_references_examples_run(llama, eager, tmp_path, monkeypatch):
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
    for code in examples("python", REFERENCE):
        exec(code, names)
    assert names["y"][:, 0].tolist() == [24, 8]
    assert len(examples("python", REFERENCE)) > 3


def test_every_command_in_the_docs_parses():
    script = "".join(examples("sh", PAGES))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    lines = script.replace("\\\n", "").splitlines()
    found = [re.search(r"(?:^compiled-lora|-m compiled_lora) (.*)", line) for line in lines]
    commands = [shlex.split(match[1], comments=True) for match in found if match]
    assert len([cli.build_parser().parse_args(command) for command in commands]) >= 10


def test_every_extra_in_the_docs_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = re.findall(r"pip install '\.\[(.*?)\]'", "".join(examples("sh", PAGES)))
    extras = {extra for each in lists for extra in each.split(",")}
    assert "serve" in extras
    assert extras <= project["optional-dependencies"].keys()


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [page.relative_to(ROOT) for page in (*GUIDES, *REFERENCE)]
    assert [path for path in paths if f"]({path}) |" not in readme] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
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
