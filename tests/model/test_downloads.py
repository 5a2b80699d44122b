"""Where a model from the Hub is kept, and which revision its tokenizer has."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from compiled_lora import LLM, ConfigError, SamplingParams
from tests.adapters.test_hub import Handler, hub  # noqa: F401
from tests.server.conftest import text_model  # noqa: F401

SETTINGS = {"compile": False, "device": "cpu", "kv_cache_memory_bytes": 2**24, "max_num_seqs": 2}


@pytest.fixture(autouse=True)
def files_may_be_missing(monkeypatch):
    """transformers asks for many that a model lacks, which adapters' code never does."""
    get = Handler.do_GET

    def get_or_miss(handler):
        try:
            get(handler)
        except KeyError:
            handler.answer(404, "EntryNotFound")

    monkeypatch.setattr(Handler, "do_GET", get_or_miss)


@pytest.fixture(autouse=True)
def own_client(monkeypatch):
    """transformers keeps one, with the address that the Hub had when it was first asked."""
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)


def test_download_dir_and_tokenizer_revision(hub, text_model, tmp_path):  # noqa: F811
    other = shutil.copytree(text_model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ 'other' }}")
    hub.revisions |= {"main": text_model, "other": other}
    draft = {"method": "draft_model", "model": "org/repo", "num_speculative_tokens": 2}
    settings = SETTINGS | {"download_dir": tmp_path / "models", "speculative_config": draft}
    with LLM("org/repo", tokenizer_revision="other", **settings) as llm:
        (output,) = llm.chat([{"role": "user", "content": "a"}], SamplingParams(max_tokens=1))
    assert output.prompt == "other"
    assert len(list((tmp_path / "models").glob("*/snapshots/*/model.safetensors"))) == 1
    assert not Path(constants.HF_HUB_CACHE).exists()
    with pytest.raises(ConfigError, match="cannot load the tokenizer"):
        LLM("org/repo", tokenizer_revision="none", **settings)
