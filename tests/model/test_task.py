"""A checkpoint for another task is refused, and one with harmless extras is not."""

import json

import peft
import pytest
import torch
import transformers

from compiled_lora import LLM, UnsupportedModelError
from tests.conftest import CPU
from tests.model.test_loader import assert_loads_as_transformers_does, load, rewrite
from tests.models import make_model, make_multimodal

TIED, UNTIED = "qwen3", "llama"


def resave(model, folder, auto_class):
    getattr(transformers, auto_class).from_pretrained(model).save_pretrained(folder)
    return folder


def set_architectures(folder, names):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": names}))


def add_tensors(folder, *names):
    rewrite(folder, lambda saved: saved | {name: torch.ones(1, 64) for name in names})
    return folder


def assert_refused(folder, reason):
    with pytest.raises(UnsupportedModelError, match=f"for another task .*{reason}"):
        load(folder)


def test_a_merged_classifier_is_refused(tmp_path):
    model = make_model(tmp_path / "base", TIED)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"])
    peft.get_peft_model(classifier, config).merge_and_unload().save_pretrained(tmp_path / "merged")
    with pytest.raises(UnsupportedModelError, match=r"'score\.weight' is the head of a classifier"):
        LLM(tmp_path / "merged", compile=False, **CPU)


@pytest.mark.parametrize("family", [TIED, UNTIED, "gpt2"])
@pytest.mark.parametrize(
    ("auto_class", "reason"),
    [
        ("AutoModelForSequenceClassification", "a classifier"),
        ("AutoModelForTokenClassification", "a classifier"),
        ("AutoModelForQuestionAnswering", "a question-answering model"),
        ("AutoModel", r"saved as \w+Model; if it does generate"),
    ],
)
def test_each_of_transformers_tasks_is_refused(tmp_path, family, auto_class, reason):
    model = make_model(tmp_path / "base", family)
    assert_refused(resave(model, tmp_path / "task", auto_class), reason)


@pytest.mark.parametrize(
    ("auto_class", "reason"),
    [("AutoModelForSequenceClassification", "a classifier"), ("AutoModel", "as Gemma3Model")],
)
def test_a_multimodal_one_is_refused(tmp_path, auto_class, reason):
    make_multimodal(tmp_path, "gemma3")
    assert_refused(resave(tmp_path / "model", tmp_path / "task", auto_class), reason)


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        (UNTIED, "score.0.weight", "a reward model"),
        (TIED, "reward_head.weight", "a reward model"),
        (TIED, "value_head.weight", "a value model"),
        (TIED, "v_head.weight", "a value model"),
    ],
)
def test_a_head_gives_it_away_whatever_its_config_says(tmp_path, family, name, reason):
    assert_refused(add_tensors(make_model(tmp_path, family), name), reason)


def test_its_class_gives_it_away_whatever_its_head_is_called(tmp_path):
    add_tensors(make_model(tmp_path), "preference.weight")
    set_architectures(tmp_path, ["LlamaForPreference"])
    assert_refused(tmp_path, "saved as LlamaForPreference")


def test_a_body_alone_generates_if_its_config_says_so_unless_it_is_pooled(tmp_path):
    body = resave(make_model(tmp_path / "base", TIED), tmp_path / "body", "AutoModel")
    set_architectures(body, ["Qwen3ForCausalLM"])
    assert_loads_as_transformers_does(body)
    (body / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    assert_refused(body, "an embedding model")


@pytest.mark.parametrize("family", [TIED, UNTIED])
def test_harmless_extras_are_not_refused(tmp_path, family):
    add_tensors(
        make_model(tmp_path, family),
        "mtp.fc.weight",
        "model.layers.3.shared_head.head.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "vision_tower.classifier.weight",
        "v_head.summary.weight",
    )
    assert_loads_as_transformers_does(tmp_path)


@pytest.mark.parametrize(
    ("family", "names"), [(TIED, None), (TIED, ["FSDPQwen3ForCausalLM"]), (UNTIED, ["LlamaModel"])]
)
def test_a_language_model_with_an_odd_config_is_not_refused(tmp_path, family, names):
    set_architectures(make_model(tmp_path, family), names)
    assert_loads_as_transformers_does(tmp_path)
