"""The forms that adapters have on disk: each loads as PEFT's own does, or is refused by name."""

import dataclasses
import json
import shutil
import zipfile

import peft
import pytest
import torch
from safetensors.torch import load_file

from compiled_lora import AdapterError, LoRARequest
from compiled_lora.adapters.peft import files
from tests.models import (
    WEIGHTS,
    edit_config,
    edit_tensors,
    generate,
    make_adapter,
    make_model,
    ours,
    rename_keys,
    save_in_shards,
)

CONFIG = "adapter_config.json"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def test_an_adapter_pays_only_for_its_own_tiles(llama, read):
    assert read(llama.loras[2].lora_path).size == 16 * ((64 + 64) + (64 + 32))


def renamed(old, new):
    return lambda folder: rename_keys(folder, old, new)


def configured(**changes):
    return lambda folder: edit_config(folder, **changes)


def written(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def with_tensors(change):
    return lambda folder: edit_tensors(folder, change)


def as_bin(folder, change=lambda tensors: tensors):
    torch.save(change(load_file(folder / WEIGHTS)), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


def as_trainers_folder(folder):
    edit_config(shutil.copytree(folder, folder / "checkpoint-5"), lora_alpha=1)
    for name in ("optimizer.pt", "training_args.bin", "tokenizer_config.json"):
        (folder / name).write_text("{}")


def with_bom_and_crlf(folder):
    text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=1).replace("\n", "\r\n")
    (folder / CONFIG).write_bytes(text.encode("utf-8-sig"))


SAME_ADAPTER = {
    "bin": as_bin,
    "shards": save_in_shards,
    "bin shards": lambda folder: save_in_shards(folder, "bin"),
    "trainers' fields": configured(
        unsloth_training_method="lora", lorap_lr_ratio=16.0, astra_config={"verbose": False}
    ),
    "checkpointing": renamed(".self_attn", "._checkpoint_wrapped_module.self_attn"),
    "trainer": as_trainers_folder,
    "bom": with_bom_and_crlf,
    "nulls": configured(
        use_rslora=None, use_dora=None, task_type=None, bias=None, rank_pattern=None
    ),
    "minimal": written(CONFIG, b'{"r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}'),
    "inert": configured(enable_lora=None, merge_weights=True, qalora_group_size=16, future=None),
    "regex": configured(target_modules=r".*\.q_proj"),
    "all-linear": configured(target_modules="all-linear"),
    "unsloth": configured(base_model_name_or_path="org/model-bnb-4bit", revision="unsloth"),
    "no base": configured(base_model_name_or_path=""),
    "_orig_mod": renamed("base_model.model.", "base_model.model._orig_mod."),
    "language_model": renamed(".layers", ".language_model.layers"),
    ".default": renamed(".weight", ".default.weight"),
    "no prefix": renamed("base_model.model.", ""),
}


@pytest.mark.parametrize("form", SAME_ADAPTER)
def test_forms_of_one_adapter_have_one_identity(read, adapter_copy, form):
    original = read(adapter_copy)
    SAME_ADAPTER[form](adapter_copy)
    assert read(adapter_copy).content_hash == original.content_hash


def test_ways_to_name_it(read, adapter_copy, monkeypatch):
    folder = adapter_copy.rename(adapter_copy.with_name("mon adapté"))
    monkeypatch.setenv("HOME", str(folder.parent))
    paths = [folder, f"{folder}/", "~/mon adapté", folder / WEIGHTS]
    assert len({read(path).content_hash for path in paths}) == 1
    for path in ("./o/missing", "a\0b", "/no/such/folder", "~nobody-here/x", "x" * 5000):
        with pytest.raises(AdapterError, match="there is no folder"):
            read(path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_files(llama, eager, adapter_copy, dtype):
    edit_tensors(adapter_copy, lambda tensors: {key: t.to(dtype) for key, t in tensors.items()})
    edit_config(adapter_copy, lora_alpha=13)
    llama.oracle.assert_matches(*generate(eager(), [LoRARequest("a", 1, adapter_copy)], [30]))


def test_a_fused_adapter_on_a_split_model_and_the_reverse(tiny, tmp_path):
    """Each against the same deltas in the model's own form, which PEFT loads."""
    groups = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
    fused = make_adapter(tiny("phi3").model, tmp_path / "fused", target_modules=list(groups))
    split = shutil.copytree(fused, tmp_path / "split")
    edit_config(split, target_modules=[name for group in groups.values() for name in group])

    def divide(tensors):
        for key, tensor in tensors.items():
            name = key.split(".")[-3]
            rows = [64, 32, 32] if name == "qkv_proj" else [112, 112]
            parts = tensor.split(rows) if "lora_B" in key else [tensor] * len(rows)
            yield from (
                (key.replace(name, n), t.clone()) for n, t in zip(groups[name], parts, strict=True)
            )

    edit_tensors(split, lambda tensors: dict(divide(tensors)))
    for family, own, other in (("phi3", fused, split), ("llama", split, fused)):
        own, other = LoRARequest("own", 71, own), LoRARequest("other", 72, other)
        (output,) = generate(tiny(family).engine(), [other], [30])
        expected = tiny(family).oracle.for_output(output, own)
        torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


def checkpoints_only(folder):
    as_trainers_folder(folder)
    (folder / CONFIG).unlink()


def truncated(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])


REFUSED = {
    "checkpoint-5": checkpoints_only,
    "Git LFS pointer": written(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n"),
    "truncated": truncated,
    "empty": written(WEIGHTS, b""),
    "more than tensors": lambda folder: as_bin(folder, lambda tensors: {"hook": shutil.rmtree}),
    "no tensors": with_tensors(lambda t: {}),
    "lack their lora_B": with_tensors(
        lambda t: {k: t[k] for k in t if f"{Q_PROJ}.lora_B" not in k}
    ),
    r"match nothing .*query\.lora_A\.weight \[8, 64\]": renamed("q_proj", "query"),
    r"NaN.*layers\.0\.self_attn\.q_proj": with_tensors(
        lambda t: t | {f"{Q_PROJ}.lora_B.weight": torch.full((64, 8), torch.nan)}
    ),
    "infinite": configured(lora_alpha=1e60),
    "given twice": with_tensors(
        lambda t: t | {f"{Q_PROJ}.lora_A.default.weight": torch.ones(8, 64)}
    ),
    r"is \[0\], not \[\d+, \d+\]": with_tensors(lambda t: {key: torch.ones(0) for key in t}),
    "floating point": with_tensors(lambda t: {key: tensor.int() for key, tensor in t.items()}),
    "does not ask for": with_tensors(lambda t: t | {f"{Q_PROJ}.lora_B.bias": torch.ones(64)}),
    "lack their lora_magnitude_vector": configured(use_dora=True),
    "lora_alpha is missing": configured(lora_alpha=None),
    "lora_alpha must be a finite number": configured(lora_alpha=10**400),
    r"is \[8, \d+\], not \[4, \d+\]": configured(r=4),
    "between 1 and 2048": configured(r=10**9),
    "invalid pattern": configured(rank_pattern={"(": 2}),
    "takes too long": configured(rank_pattern={r"(?<x>.*.*.*)*(?<y>.|..)*\g<x>\g<y>[!?]": 2}),
    "repeats written out": configured(alpha_pattern={"((a{2000}){2000}){2000}": 2}),
    "the limit is 20,000": configured(modules_to_save=["norm"] * 20_001),
    "over 512 characters": renamed("q_proj", "q_proj" + ".base_layer" * 50),
    r"not printable.*q\\n": with_tensors(lambda t: t | {"q\n": torch.ones(1)}),
    "match nothing .*vision_tower": renamed("layers.0", "vision_tower.layers.0"),
    "that have no LoRA": with_tensors(lambda t: t | {"other.lora_velora_embed": torch.ones(1)}),
    "modules_to_save must be a list": configured(modules_to_save=7),
    "exceed the vocabulary": configured(alora_invocation_tokens=[9999]),
    "cannot be read as JSON": written(CONFIG, b'{"r": 8,'),
    "JSON object": written(CONFIG, b"[]"),
    "MLX": written(CONFIG, b'{"lora_parameters": {"rank": 8}}'),
    "IA3.*merge_and_unload": configured(peft_type="IA3"),
    "PREFIX_TUNING": configured(peft_type="PREFIX_TUNING"),
    "SEQ_CLS, but it has no score.weight": configured(task_type="SEQ_CLS"),
    "TOKEN_CLS": configured(task_type="TOKEN_CLS"),
    "enable_lora": configured(enable_lora=[True, False, True]),
    "layer_replication": configured(layer_replication=[[0, 2], [1, 3]]),
    **{
        name: configured(**{name: True}) for name in ("use_qalora", "use_bdlora", "from_the_future")
    },
    **{name: configured(**{name: {"top_k": 3}}) for name in ("arrow_config", "kasa_config")},
    **{
        f"{start}.*path_initial_model": configured(init_lora_weights=start)
        for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "astra", "lora_ga")
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_by_name(read, adapter_copy, message):
    REFUSED[message](adapter_copy)
    with pytest.raises(AdapterError, match=message):
        read(adapter_copy)


def test_every_field_of_pefts_config_is_classed(read, adapter_copy):
    refused = set()
    saved = (adapter_copy / CONFIG).read_bytes()
    for field in dataclasses.fields(peft.LoraConfig):
        (adapter_copy / CONFIG).write_bytes(saved)
        edit_config(adapter_copy, **{field.name: "on"})
        try:
            read(adapter_copy)
        except AdapterError as error:
            if f"{field.name}='on' is not supported" in str(error):
                refused.add(field.name)
    assert refused == {
        "layer_replication",
        "use_qalora",
        "use_bdlora",
        "arrow_config",
        "kasa_config",
    }


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"init_lora_weights": "nora"},
            marks=pytest.mark.skipif(peft.__version__.startswith("0.21"), reason="new in 0.22"),
        ),
        {"init_lora_weights": "mica", "target_modules": ["q_proj", "embed_tokens"]},
        {"init_lora_weights": "Gaussian"},
        {"init_lora_weights": "orthogonal"},
        {"velora_config": {"num_groups": 4}},
        {"monteclora_config": {"num_samples": 2, "buffer_size": 1}},
    ],
    ids=str,
)
def test_what_acts_only_in_training_changes_nothing(llama, eager, tmp_path, settings):
    folder = make_adapter(llama.model, tmp_path, **{"target_modules": ["q_proj"]} | settings)
    llama.oracle.assert_matches(*generate(eager(), [LoRARequest("a", 1, folder)], [30]))


@pytest.mark.parametrize("name", ["model.unembed_tokens", "model.lm_head"])
def test_other_names_of_the_head(llama, read, tmp_path, name):
    settings = {"target_modules": ["lm_head"], "alpha_pattern": {"lm_head": 3}}
    folder = make_adapter(llama.model, tmp_path, **settings)
    original = read(folder)
    rename_keys(folder, "lm_head", name)
    edit_config(folder, alpha_pattern={name: 3})
    assert read(folder).content_hash == original.content_hash


def test_patterns_have_a_time_limit_in_all(read, adapter_copy, monkeypatch):
    monkeypatch.setattr("compiled_lora.adapters.peft.patterns.MAX_TOTAL_SECONDS", 0.001)
    edit_config(adapter_copy, alpha_pattern={f"other{i}+": 1 for i in range(300)})
    with pytest.raises(AdapterError, match="alpha_pattern takes too long"):
        read(adapter_copy)


def test_every_reason_comes_at_once(read, adapter_copy):
    edit_config(adapter_copy, use_qalora=True, init_lora_weights="olora", r=4)
    renamed("q_proj", "query")(adapter_copy)
    with pytest.raises(AdapterError) as refusal:
        read(adapter_copy)
    assert str(refusal.value).count("\n  - ") == 4


def test_an_adapter_of_another_model_is_refused(read, tmp_path):
    other = make_model(tmp_path / "model", hidden_size=32)
    with pytest.raises(AdapterError, match=r"v_proj\.lora_A\.weight is \[8, 32\], not \[8, 64\]"):
        read(make_adapter(other, tmp_path / "adapter", target_modules=["v_proj"]))


def test_limits_are_checked_before_anything_is_allocated(read, adapter_copy, monkeypatch):
    monkeypatch.setattr("compiled_lora.adapters.store.pinned_memory.zeros", None)
    with pytest.raises(AdapterError, match="device pool has room for 100"):
        read(adapter_copy, room=100)
    monkeypatch.setattr(files, "MAX_TENSORS", 41)
    with pytest.raises(AdapterError, match="42 tensors, and the limit is 41"):
        read(adapter_copy)
    (adapter_copy / WEIGHTS).unlink()
    with zipfile.ZipFile(adapter_copy / "adapter_model.bin", "w") as archive:
        archive.writestr("data.pkl", b"")
        archive.infolist()[0].file_size = 2**50
    with pytest.raises(AdapterError, match="over half of the free memory"):
        read(adapter_copy)
    (adapter_copy / CONFIG).write_bytes(b" " * (files.MAX_CONFIG_BYTES + 1))
    with pytest.raises(AdapterError, match="the limit is 16,777,216"):
        read(adapter_copy)
