import pytest

from compiled_lora.cli import main
from tests.models import VOCAB, edit_tensors, make_adapter, make_task_adapter


def verify(llama, adapter, *flags):
    engine = ["--no-compile", "--skip-tokenizer-init", "--device", "cpu"]
    main(["verify", str(llama.model), str(adapter), *engine, *flags])


@pytest.mark.parametrize(
    ("settings", "flags", "expected"),
    [
        ({}, [], "3 base_model.model.model.layers.*.self_attn.q_proj.lora_A.weight -> LoRA on"),
        ({"use_dora": True}, ["--dtype", "bfloat16"], "DoRA on 3 weights"),
        ({"alora_invocation_tokens": [5, 6]}, ["--all-tensors"], "layers.2.self_attn.q_proj"),
        ({"vocab": VOCAB + 2, "trainable_token_indices": [VOCAB]}, [], "a vocabulary of 322"),
    ],
)
def test_an_applied_adapter(llama, tmp_path, capsys, settings, flags, expected):
    verify(
        llama, make_adapter(llama.model, tmp_path, target_modules=["q_proj"], **settings), *flags
    )
    output = capsys.readouterr().out
    assert expected in output
    assert "OK: the adapter is applied" in output


@pytest.mark.parametrize(
    ("task_type", "settings", "expected"),
    [
        ("SEQ_CLS", {"num_labels": 1}, "a label's logit"),
        ("SEQ_CLS", {"vocab": VOCAB + 1}, "a classifier of 3 labels"),
        ("FEATURE_EXTRACTION", {}, "an element of an embedding"),
        (
            "FEATURE_EXTRACTION",
            {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]},
            "replaces model.norm.weight",
        ),
    ],
)
def test_an_adapter_with_a_head(
    llama, tmp_path, capsys, monkeypatch, task_type, settings, expected
):
    make_task_adapter(llama.model, tmp_path, task_type, **settings)
    verify(llama, tmp_path)
    assert expected in capsys.readouterr().out
    monkeypatch.setattr("compiled_lora.adapters.peft.config.PeftConfig.scale_of", lambda *_: 1.1)
    with pytest.raises(SystemExit, match="1"):
        verify(llama, tmp_path)
    assert "MISMATCH" in capsys.readouterr().out


def test_an_untrained_adapter_has_no_effect(llama, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        verify(llama, make_adapter(llama.model, tmp_path, strength=0, target_modules=["q_proj"]))
    assert "NO EFFECT" in capsys.readouterr().out


def test_a_mismatch_is_caught(llama, adapter_copy, capsys, monkeypatch):
    monkeypatch.setattr("compiled_lora.adapters.peft.config.PeftConfig.scale_of", lambda *_: 2.1)
    with pytest.raises(SystemExit, match="1"):
        verify(llama, adapter_copy)
    assert "MISMATCH" in capsys.readouterr().out


def test_keys_that_peft_would_ignore_are_compared_all_the_same(llama, adapter_copy, capsys):
    edit_tensors(
        adapter_copy, lambda t: {key.replace("base_model.model.", ""): t[key] for key in t}
    )
    verify(llama, adapter_copy)
    assert "OK: the adapter is applied" in capsys.readouterr().out
