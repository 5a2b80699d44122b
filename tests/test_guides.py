"""Follows the tutorial and the guides as they are written. `tests/pages.py` says how.

What a page shows as output is checked by the reader. The tests add what no page prints.
The server's port is a free one, and the one model that is too large has a stand-in.
"""

import re
import shutil

import pytest

from tests.pages import GUIDES, ROOT, Reader, blocks
from tests.server.scripted import ANSWER, THOUGHT, make_scripted

pytestmark = pytest.mark.long


def follow(page, folder, substitutes=None):
    return Reader(folder, substitutes).follow((ROOT / "docs" / page).read_text())


@pytest.fixture
def clone(tmp_path):
    """All that the guides use of a clone."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


def test_tutorial(tmp_path):
    reader = follow("tutorial.md", tmp_path)
    (log,) = reader.server_logs
    once_serving = log.read_text().partition("listening on")[2]
    assert "reloaded the adapter 'library'" in once_serving
    assert "compile" not in once_serving
    stats = reader.names["llm"].compile_stats
    assert stats.pieces_compiled == 0 < stats.pieces_loaded


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    (log,) = follow("guides/qlora.md", tmp_path).server_logs
    gibibytes = re.search(r"weights ([\d.]+) GiB", log.read_text())[1]
    assert float(gibibytes) < 0.25  # they take 0.5 unless they are quantised


def test_agents(clone):
    """In place of Qwen3, a tiny model recites a call and an answer under Qwen3's own template."""
    pytest.importorskip("trl")
    model = make_scripted(clone / "scripted")
    stand_in = f"serve {model} --lora-modules Qwen/Qwen3-0.6B={model.parent}/adapters/qwen3"
    reader = follow("guides/agents.md", clone, {"serve Qwen/Qwen3-0.6B": stand_in})
    _, call, result, answer = reader.names["messages"]
    assert call.reasoning == THOUGHT
    assert result["content"] == "The weather in Oslo is snowy."
    assert answer.content == ANSWER


def test_batch_jobs(clone):
    reader = follow("guides/batch-jobs.md", clone)
    rows = (clone / "out.jsonl").read_text().splitlines(keepends=True)
    assert rows[:-1] == reader.names["good_rows"]


def test_rl(tmp_path):
    rewards = follow("guides/rl.md", tmp_path).names["mean_rewards"]
    assert rewards[-1] > rewards[0] + 0.15


def test_deployment(clone):
    (log,) = follow("guides/deployment.md", clone).server_logs
    assert "load compiled code" in log.read_text()
    assert "compile cache miss" not in log.read_text()


def test_every_guide_is_followed():
    assert [page for page in GUIDES if f"test_{page.stem.replace('-', '_')}" not in globals()] == []


def test_only_installs_and_containers_are_passed_over():
    found = [block for page in GUIDES for block in blocks(page.read_text())]
    programs = {block.code.split()[0] for block in found if block.why_not_run}
    assert programs == {"pip", "docker", "kubectl"}


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\nfalse | cat\necho on\n```\n", "false"),
        ("```sh\necho one\n```\n\n```text\ntwo\n```\n", "the page shows 'two'"),
        ("```python\nprint('a\\nb')\n```\n\n```text\nb\na\n```\n", "the page shows 'a'"),
        ("```sh\ncompiled-lora serve MODEL --no-such-flag\n```\n", "no-such-flag"),
        ("```yaml\na: 1\n```\n", "nothing runs"),
    ],
)
def test_a_page_that_is_wrong_fails(page, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        Reader(tmp_path).follow(page)
