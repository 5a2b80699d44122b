import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_lora import AdapterError, LoRARequest
from compiled_lora.adapters.store import AdapterStore, read_adapter
from tests.models import edit_config, make_adapter, make_model

WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def linears(llama):
    return llama.engine().llm_engine._runner.decoder.linears


@pytest.fixture
def read(linears):
    return lambda path: read_adapter(LoRARequest("test", 1, path), linears)


def edit_tensors(folder, change):
    save_file(
        change({k: v.clone() for k, v in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS
    )


def test_an_adapter_pays_only_for_its_own_tiles(llama, read):
    assert read(llama.loras[2].lora_path).size == 16 * ((64 + 64) + (64 + 32))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_other_kinds_are_refused_by_name(llama, read, tmp_path, settings, name):
    folder = make_adapter(llama.model, tmp_path, **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(AdapterError, match=name):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias='all'"),
        ({"from_the_future": True}, "from_the_future"),
        ({"lora_alpha": None}, "lora_alpha is missing"),
        ({"r": 4}, r"is \[8, \d+\], not \[4, \d+\]"),
        ({"rank_pattern": {"(": 2}}, "invalid pattern"),
    ],
)
def test_a_bad_config_is_refused(read, adapter_copy, changes, message):
    edit_config(adapter_copy, **changes)
    with pytest.raises(AdapterError, match=message):
        read(adapter_copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {f"{Q_PROJ}.lora_B.weight": torch.full((64, 8), torch.nan)}, "NaN"),
        (lambda t: {k: v for k, v in t.items() if k != f"{Q_PROJ}.lora_B.weight"}, "only one of"),
        (lambda t: {k.replace("q_proj", "query"): v for k, v in t.items()}, "match no linear"),
        (lambda t: t | {f"{Q_PROJ}.base_layer.weight": torch.ones(64, 64)}, "differ from the base"),
        (lambda t: {}, "no LoRA tensors"),
    ],
)
def test_bad_tensors_are_refused(read, adapter_copy, change, message):
    edit_tensors(adapter_copy, change)
    with pytest.raises(AdapterError, match=message):
        read(adapter_copy)


def test_an_adapter_of_another_model_is_refused(read, tmp_path):
    other = make_model(tmp_path / "model", hidden_size=32)
    with pytest.raises(AdapterError, match=r"lora_A is \[8, 32\], not \[8, 64\]"):
        read(make_adapter(other, tmp_path / "adapter", target_modules=["v_proj"]))


def test_a_known_id_keeps_its_weights_until_it_is_reloaded(llama, linears, adapter_copy):
    store = AdapterStore(linears)
    first = store.load([LoRARequest("a", 1, adapter_copy)])[1]
    shutil.copytree(llama.loras[1].lora_path, adapter_copy, dirs_exist_ok=True)
    assert store.load([LoRARequest("a", 1, adapter_copy)])[1] is first
    assert store.load([LoRARequest("a", 1, adapter_copy, load_inplace=True)])[1].tiles == 3
    with pytest.raises(ValueError, match="lora_int_id 2 is given to both"):
        store.load([LoRARequest("a", 2, "one"), LoRARequest("b", 2, "other")])
