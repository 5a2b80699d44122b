import importlib.metadata
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from compiled_lora.config import EngineConfig
from compiled_lora.runtime import cache_key


def ingredients(model, **settings):
    config = EngineConfig(model=str(model), device="cpu", **settings)
    return cache_key.ingredients_without_weights(config)[0]


def changed(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


def edited_copy(model, folder, **changes):
    folder.mkdir()
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_a_fine_tune_elsewhere_with_other_pools_has_the_same_key(llama, tmp_path):
    tuned = edited_copy(llama.model, tmp_path / "tuned", eos_token_id=7, _name_or_path="org/tuned")
    pools = {"max_num_seqs": 3, "max_model_len": 77, "max_loras": 2, "kv_cache_memory_bytes": 10**6}
    found = ingredients(tuned, seed=5, max_num_batched_tokens=9, cache_dir=str(tmp_path), **pools)
    assert found == ingredients(llama.model)
    assert not any("/" in value for value in found.values())


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"dtype": "bfloat16"}, "dtype"),
        ({"enable_lora": False}, "enable_lora"),
        ({"disabled_passes": ["merge_linears"]}, "disabled_passes"),
    ],
)
def test_settings_that_reach_the_graph_change_it(llama, settings, name):
    assert name in changed(ingredients(llama.model), ingredients(llama.model, **settings))


def test_the_models_config_changes_it(llama, tmp_path):
    other = edited_copy(llama.model, tmp_path / "other", rms_norm_eps=0.1)
    assert changed(ingredients(llama.model), ingredients(other)) == {"config.rms_norm_eps"}


def test_the_device_and_the_libraries_change_it(llama, monkeypatch):
    before = ingredients(llama.model)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
    monkeypatch.setattr(torch.version, "git_version", "other")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "other")
    assert changed(before, ingredients(llama.model)) == {"device", "torch", "transformers"}


def test_a_second_gpu_of_the_same_kind_has_its_own(monkeypatch):
    card = SimpleNamespace(name="H100", multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    first, second = (cache_key._describe(torch.device("cuda", index)) for index in (0, 1))
    assert first != second


def test_the_modelling_source_changes_it(llama, monkeypatch, tmp_path):
    from transformers.models.llama import modeling_llama

    before, copy = ingredients(llama.model), tmp_path / "modeling_llama.py"
    monkeypatch.setattr(modeling_llama, "__file__", str(shutil.copy(modeling_llama.__file__, copy)))
    assert ingredients(llama.model) == before
    copy.write_text(copy.read_text() + "# edited\n")
    assert changed(before, ingredients(llama.model)) == {"model source"}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("ops/lora.py", "ops source"),
        ("ops/kernels/tables/sm_90/linear.json", "ops source"),
        ("passes/fuse_expand.py", "passes source"),
        ("model/decoder.py", "engine source"),
    ],
)
def test_our_own_source_changes_it(llama, monkeypatch, tmp_path, file, name):
    before, copy = ingredients(llama.model), shutil.copytree(cache_key._PACKAGE, tmp_path / "copy")
    monkeypatch.setattr(cache_key, "_PACKAGE", copy)
    assert ingredients(llama.model) == before
    (copy / file).write_text((copy / file).read_text() + "\n")
    assert changed(before, ingredients(llama.model)) == {name}
