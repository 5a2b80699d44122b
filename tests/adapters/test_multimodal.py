"""Adapters that were trained on a model with a tower, against PEFT on that whole model."""

import functools
import itertools
import json
import re
from types import SimpleNamespace

import pytest
import torch

from compiled_lora import LLM, AdapterError, LoRARequest
from compiled_lora.cli import main
from tests.conftest import CPU
from tests.models import (
    Oracle,
    edit_tensors,
    generate,
    make_adapter,
    make_whole_model,
    ours,
    rename_keys,
)

TEXT = "model.language_model"
QV = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "q and v": QV,
    "all-linear": {"target_modules": "all-linear", "use_dora": True},
    "patterns": QV
    | {
        "alpha_pattern": {
            rf"^{TEXT}.layers.0.self_attn.q_proj": 40,
            r"language_model\..*v_proj": 3,
        },
        "rank_pattern": {f"{TEXT}.layers.1.self_attn.v_proj": 3, ".*_tower.*": 2},
    },
    "saved": QV
    | {"modules_to_save": [f"{TEXT}.embed_tokens", f"{TEXT}.norm", "multi_modal_projector"]},
    "tokens": QV | {"trainable_token_indices": {f"{TEXT}.embed_tokens": list(range(3, 200))}},
    "parameters": {
        "target_modules": ["q_proj"],
        "target_parameters": [f"{TEXT}.layers.1.mlp.up_proj.weight"],
        "alpha_pattern": {f"{TEXT}.layers.1.mlp.up_proj.weight": 40},
    },
    "tables": {
        "target_modules": ["embed_tokens", "lm_head"],
        "alpha_pattern": {f"{TEXT}.embed_tokens": 40, "^lm_head": 3},
    },
}
# How transformers 4 named the same modules.
OLD_NAMES = {
    r"model\.language_model\.": "language_model.model.",
    r"lm_head": "language_model.lm_head",
    r"(?<!base_)model\.vision_tower\.(vision_model\.)?": "vision_tower.vision_model.",
    r"(?<!base_)model\.(audio_tower|multi_modal_projector)": r"\1",
}
_ids = itertools.count(1)


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        whole = make_whole_model(folder, kind)
        llm = LLM(folder, compile=False, **CPU)
        return SimpleNamespace(folder=folder, whole=whole, llm=llm, oracle=Oracle(whole))

    return build


def answer(setup, folder):
    (output,) = generate(setup.llm, [LoRARequest("a", next(_ids), folder)], [30])
    return output


def old_name(text):
    return functools.reduce(lambda name, rule: re.sub(*rule, name), OLD_NAMES.items(), text)


def with_old_keys(folder):
    prefix = "base_model.model."
    edit_tensors(folder, lambda t: {prefix + old_name(k.removeprefix(prefix)): t[k] for k in t})


def with_old_config(folder):
    path = folder / "adapter_config.json"
    path.write_text(old_name(json.dumps(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("gemma3", name) for name in ADAPTERS),
        ("llava", "patterns"),
        ("qwen2_audio", "all-linear"),
    ],
)
def test_text_has_pefts_numbers_in_either_layout(multimodal, tmp_path, kind, name):
    setup = multimodal(kind)
    output = answer(setup, make_adapter(setup.whole, tmp_path, **ADAPTERS[name]))
    setup.oracle.assert_matches(output)
    for change in (with_old_keys, with_old_config):
        change(tmp_path)
        torch.testing.assert_close(ours(answer(setup, tmp_path)), ours(output))


def test_a_pattern_that_peft_passes_over_is_passed_over(multimodal, tmp_path):
    setup = multimodal("llava")
    patterns = {"model.layers.0.self_attn.q_proj": 99, "_proj": 99, "layers.1": 99}
    folder = make_adapter(setup.whole, tmp_path, alpha_pattern=patterns, **QV)
    setup.oracle.assert_matches(answer(setup, folder))


def test_experts_are_told_apart_by_their_full_names(tmp_path):
    whole = make_whole_model(tmp_path / "model", "llava", model_type="mixtral", num_local_experts=3)
    names = [f"{TEXT}.layers.0.mlp.experts.down_proj", f"{TEXT}.layers.1.mlp.experts.gate_up_proj"]
    settings = {"target_modules": [], "target_parameters": names, "alpha_pattern": {names[0]: 30}}
    setup = SimpleNamespace(llm=LLM(tmp_path / "model", compile=False, **CPU))
    Oracle(whole).assert_matches(answer(setup, make_adapter(whole, tmp_path / "a", **settings)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vision_tower", "vision_towers"),
        ("encoder.layers.0", "encoder.layers.1"),
        ("language_model.layers.2", "language_model.layers.3"),
    ],
)
def test_a_key_that_the_whole_model_lacks_is_refused(multimodal, tmp_path, old, new):
    setup = multimodal("llava")
    rename_keys(make_adapter(setup.whole, tmp_path, **QV), old, new)
    with pytest.raises(AdapterError, match=f"match nothing.*{new}"):
        answer(setup, tmp_path)


def verify(setup, adapter):
    engine = ["--no-compile", "--skip-tokenizer-init", "--device", "cpu"]
    main(["verify", str(setup.folder), str(adapter), *engine])


@pytest.mark.parametrize("name", ["patterns", "saved", "tokens", "parameters"])
def test_verify_lists_the_towers_tensors(multimodal, tmp_path, capsys, name):
    setup = multimodal("gemma3")
    make_adapter(setup.whole, tmp_path, **ADAPTERS[name])
    if name == "patterns":
        with_old_keys(tmp_path)
        with_old_config(tmp_path)
    verify(setup, tmp_path)
    output = capsys.readouterr().out
    assert re.search(r"vision_tower\S+q_proj\.lora_A\.weight -> not used: no request", output)
    assert "OK: the adapter is applied" in output


def test_an_adapter_for_the_tower_alone_has_no_effect(multimodal, tmp_path, capsys, caplog):
    setup = multimodal("llava")
    make_adapter(setup.whole, tmp_path, target_modules=["fc1"])
    with pytest.raises(SystemExit, match="1"):
        verify(setup, tmp_path)
    assert "NO EFFECT" in capsys.readouterr().out
    assert "2 of its 2 tensors" in caplog.text
