import pytest

from compiled_lora.cli import main
from tests.models import VOCAB, edit_tensors, make_adapter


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
