"""The model's tokenizer and adapters', from files as trainers and editors leave them."""

import json
import shutil

import pytest
import tokenizers
import transformers

from compiled_lora import ConfigError
from compiled_lora.adapters.peft.files import UnreadableError
from compiled_lora.adapters.sources import FolderSource
from compiled_lora.adapters.tokenizers import AdapterTokenizers
from compiled_lora.api.config import EngineConfig
from compiled_lora.model.hf.config import load_hf_config
from compiled_lora.model.hf.tokenizer import TokenizerLoader
from tests.models import VOCAB, downloaded, make_model
from tests.processes import spawn
from tests.tiny_tokenizers import TEMPLATE, byte_level, pieces, save_slow_pieces

TEXT = "Steps:\n\n1. Stir the 語"
SAVERS = {
    "byte-level": lambda folder: byte_level().save_pretrained(folder),
    "pieces": lambda folder: pieces().save_pretrained(folder),
    "slow": save_slow_pieces,
}


def loader_of(model):
    config = EngineConfig(model=str(model))
    return TokenizerLoader(config, load_hf_config(config))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def of_adapter(loader, folder):
    return AdapterTokenizers(loader).find(FolderSource(folder), is_required=True)


@pytest.fixture(params=SAVERS)
def model(request, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path / "model")
    SAVERS[request.param](tmp_path / "model")
    return tmp_path / "model"


def test_the_same_files_give_the_same_ids(model, tmp_path):
    adapter = shutil.copytree(model, tmp_path / "a", ignore=shutil.ignore_patterns("config.json"))
    loader = loader_of(model)
    expected = transformers.AutoTokenizer.from_pretrained(model).encode(TEXT)
    assert of_adapter(loader, adapter).encode(TEXT) == loader.base.encode(TEXT) == expected
    assert len(expected) > 8
    (adapter / "tokenizer_config.json").unlink()
    own = of_adapter(loader, adapter)
    assert (own.encode(TEXT), own.eos_token) == (expected, "</s>")


def test_a_sentencepiece_model_names_its_extra_if_that_is_missing(tmp_path):
    model = save_slow_pieces(make_model(tmp_path))
    program = "import sys; sys.modules['sentencepiece'] = None; from compiled_lora import LLM; "
    _, errors = spawn("-c", f"{program}LLM({str(model)!r}, compile=False)").communicate()
    assert errors.endswith("is missing: run `pip install 'compiled-lora[sentencepiece]'`\n")


@pytest.mark.parametrize("left_out", ["", "tokenizer.json", "tokenizer.json vocab.json merges.txt"])
def test_a_real_models_files_give_its_ids(tmp_path, left_out):
    loader = loader_of(downloaded())
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        if name not in left_out.split():
            shutil.copy(transformers.utils.cached_file(downloaded(), name), tmp_path)
    text = f"<|im_start|>{TEXT}"
    assert of_adapter(loader, tmp_path).encode(text) == loader.base.encode(text)


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {"<new>": VOCAB}},
        {"added_tokens.json": {"<new>": VOCAB}, "tokenizer_config.json": {"pad_token": "</s>"}},
        {"tokenizer_config.json": {"added_tokens_decoder": {VOCAB: {"content": "<new>"}}}},
    ],
    ids=list,
)
def test_added_tokens_without_a_vocabulary(model, tmp_path, files):
    loader = loader_of(model)
    own = of_adapter(loader, write(tmp_path / "a", files))
    assert own.encode(f"{TEXT}<new>") == [*loader.base.encode(TEXT), VOCAB]
    assert len(loader.base) == VOCAB


@pytest.mark.parametrize("name", ["tokenizer_config.json", "special_tokens_map.json"])
def test_another_eos_token_without_a_vocabulary(model, tmp_path, name):
    loader = loader_of(model)
    own = of_adapter(loader, write(tmp_path / "a", {name: {"eos_token": "<s>"}}))
    assert (own.eos_token_id, loader.base.eos_token_id) == (1, 2)
    assert own.encode(TEXT) == loader.base.encode(TEXT)


@pytest.mark.parametrize("new_eos", [None, "<unk>"])
def test_a_trainers_settings_do_not_change_prompts(model, tmp_path, new_eos):
    loader = loader_of(model)
    trainers = transformers.AutoTokenizer.from_pretrained(model)
    trainers.add_bos_token = loader.base.encode("") == [1]
    trainers.add_eos_token = True
    trainers.pad_token = "</s>"
    assert trainers(TEXT, truncation=True, max_length=4, padding="max_length").input_ids[-1] == 2
    trainers.eos_token = new_eos or "</s>"
    trainers.save_pretrained(tmp_path / "a")
    assert of_adapter(loader, tmp_path / "a").encode(TEXT) == loader.base.encode(TEXT)
    if not new_eos:  # as when the adapter has been merged
        trainers.save_pretrained(model)
        assert loader_of(model).base.encode(TEXT) == loader.base.encode(TEXT)


def test_all_that_comes_before_a_prompt_stays_when_the_eos_goes(tmp_path):
    tokenizer = byte_level()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<pad> <s> $A </s>", special_tokens=[("<pad>", 0), ("<s>", 1), ("</s>", 2)]
    )
    for saved in (tokenizer, transformers.LlamaConfig()):
        saved.save_pretrained(tmp_path)
    assert loader_of(tmp_path).base.encode("a") == [0, 1, *byte_level().encode("a")]


def test_a_tokenizer_of_another_model_is_the_adapters_too(tmp_path):
    transformers.Qwen2Config().save_pretrained(tmp_path / "model")
    pieces().save_pretrained(tmp_path / "tokenizer")
    config = EngineConfig(model=str(tmp_path / "model"), tokenizer=str(tmp_path / "tokenizer"))
    loader = TokenizerLoader(config, load_hf_config(config))
    own = of_adapter(loader, write(tmp_path / "a", {"tokenizer_config.json": {"pad_token": "<s>"}}))
    assert own.encode(TEXT) == loader.base.encode(TEXT) == pieces().encode(TEXT)


@pytest.mark.parametrize("others", [{}, {"added_tokens.json": {"<new>": VOCAB}}], ids=len)
def test_adapters_that_differ_in_their_templates_share_a_vocabulary(model, tmp_path, others):
    loader = loader_of(model)
    find = AdapterTokenizers(loader).find
    first, second = (
        find(
            FolderSource(write(tmp_path / name, others | {"chat_template.jinja": name})),
            is_required=True,
        )
        for name in "ab"
    )
    assert (first.chat_template, second.chat_template) == ("a", "b")
    assert first.backend_tokenizer is second.backend_tokenizer
    assert (first.backend_tokenizer is loader.base.backend_tokenizer) == (not others)
    assert loader.base.chat_template in (None, TEMPLATE)


def test_a_vocabulary_that_fails_takes_no_template_or_setting_with_it(model, tmp_path, caplog):
    files = {"tokenizer.json": "version https://git-lfs.github.com/spec/v1"}
    files |= {"chat_template.jinja": "own", "tokenizer_config.json": {"eos_token": "<s>"}}
    source = FolderSource(write(tmp_path / "a", files))
    own = AdapterTokenizers(loader_of(model)).find(source, is_required=False)
    assert (own.chat_template, own.eos_token_id) == ("own", 1)
    assert "the model's is used" in caplog.text


@pytest.mark.parametrize("stage", ["normalizer", "decoder"])
def test_a_tokenizer_that_multiplies_text_is_refused(model, tmp_path, stage):
    step = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 100}
    description = json.loads(pieces().backend_tokenizer.to_str())
    description[stage] = {"type": "Sequence", f"{stage}s": [step] * 2}
    with pytest.raises(UnreadableError, match=f"its {stage} could make a text over 1,024 times"):
        of_adapter(loader_of(model), write(tmp_path / "a", {"tokenizer.json": description}))


NAMED = [{"name": "default", "template": "{{ 1 }}"}, {"name": "rag", "template": "{{ 2 }}"}]
BY_NAME = {"default": "{{ 1 }}", "rag": "{{ 2 }}"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"chat_template.jinja": "\ufeff{{ 1 }}\r\n"}, "{{ 1 }}\n"),
        ({"chat_template.json": '\ufeff{"chat_template": "{{ 1 }}"}'}, "{{ 1 }}"),
        ({"chat_template.json": {"chat_template": NAMED}}, BY_NAME),
        (
            {"chat_template.jinja": "{{ 1 }}", "additional_chat_templates/rag.jinja": "{{ 2 }}"},
            BY_NAME,
        ),
    ],
    ids=["BOM", "processor's", "named", "folder"],
)
def test_templates_wherever_they_are_saved(model, tmp_path, files, expected):
    assert of_adapter(loader_of(model), write(tmp_path / "a", files)).chat_template == expected
    (model / "chat_template.jinja").unlink(missing_ok=True)
    assert loader_of(write(model, files)).base.chat_template == expected


def test_an_adapters_named_templates_and_the_models_own(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    pieces().save_pretrained(tmp_path)
    loader = loader_of(tmp_path)
    for settings, expected in (({"chat_template": NAMED}, BY_NAME), ({}, TEMPLATE)):
        folder = write(tmp_path / "a", {"tokenizer_config.json": settings})
        assert of_adapter(loader, folder).chat_template == expected


def test_an_adapters_code_is_not_run(model, tmp_path):
    config = EngineConfig(model=str(model), trust_remote_code=True)
    loader = TokenizerLoader(config, load_hf_config(config))
    settings = {"auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    folder = write(tmp_path / "a", {"tokenizer_config.json": settings, "own.py": "1 / 0"})
    assert of_adapter(loader, folder).encode(TEXT) == loader.base.encode(TEXT)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": "[" * 10**5},
        {"tokenizer_config.json": [1]},
        {"tokenizer.json": {"added_tokens": 5}},
        {"chat_template.json": {"template": "x"}},
        {"chat_template.json": {"chat_template": 5}},
    ],
    ids=range(5),
)
def test_damaged_files_are_named_as_the_tokenizers(model, tmp_path, files):
    with pytest.raises(UnreadableError, match="its tokenizer fails"):
        of_adapter(loader_of(model), write(tmp_path / "a", files))
    (model / "chat_template.jinja").unlink(missing_ok=True)
    with pytest.raises(ConfigError, match="cannot load the tokenizer"):
        loader_of(write(model, files))
