import dataclasses
import importlib.metadata
import json
import re
import shutil
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config as inductor_config

import compiled_lora
from compiled_lora.api.config import EngineConfig
from compiled_lora.engine.executors import cache_ingredients
from compiled_lora.ops import dependent_launch
from compiled_lora.runner import cache_key

PACKAGE = Path(compiled_lora.__file__).parent


def ingredients(model, **settings):
    config = EngineConfig(model=str(model), device="cpu", **settings)
    return cache_ingredients(config)[0]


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
        ({"quantization": "fp8"}, "quantisation"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"enable_lora": False}, "enable_lora"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ({"disabled_passes": ["merge_linears"]}, "disabled_passes"),
    ],
)
def test_settings_that_reach_the_graph_change_it(llama, settings, name):
    assert name in changed(ingredients(llama.model), ingredients(llama.model, **settings))


def test_the_kv_caches_dtype_counts_as_it_resolves(llama):
    fp8, synonym = (ingredients(llama.model, kv_cache_dtype=name) for name in ("fp8", "fp8_e4m3"))
    assert fp8 == synonym


def test_a_draft_model_has_a_key_of_its_own_and_how_far_it_drafts_is_in_neither(llama, tmp_path):
    def keys(**speculation):
        config = EngineConfig.from_arguments(
            llama.model, {"device": "cpu", "speculative_config": speculation}
        )
        return cache_ingredients(config)

    draft = {
        "method": "draft_model",
        "model": edited_copy(llama.model, tmp_path / "d", rms_norm_eps=0.1),
    }
    target, own = keys(**draft, num_speculative_tokens=2)
    assert target == ingredients(llama.model)
    assert changed(target, own) == {"config.rms_norm_eps", "enable_lora", "is a draft"}
    assert keys(**draft, num_speculative_tokens=5, adaptive=False) == [target, own]
    assert keys(method="ngram", num_speculative_tokens=3, prompt_lookup_max=2) == [target]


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
    first, second = (cache_key.describe_device(torch.device("cuda", index)) for index in (0, 1))
    assert first != second


def test_the_switch_for_dependent_launch_changes_a_gpus(llama, monkeypatch):
    monkeypatch.setattr(cache_key, "describe_device", str)
    monkeypatch.setattr(cache_key, "_triton_version", str)
    monkeypatch.setattr(dependent_launch, "is_allowed", dependent_launch.is_allowed.__wrapped__)

    def on_gpu(value):
        monkeypatch.setenv("COMPILED_LORA_DEPENDENT_LAUNCH", value)
        config = EngineConfig(model=str(llama.model))
        return cache_key.ingredients(config, llama.oracle.base, torch.device("cuda", 0), [])

    assert on_gpu("") == on_gpu("1")
    assert changed(on_gpu("1"), on_gpu("0")) == {"dependent launch"}
    with pytest.raises(compiled_lora.ConfigError, match="must be 0 or 1, not 'off'"):
        on_gpu("off")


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
        ("adapters/store/device_pool.py", "engine source"),
        ("runner/input_buffers.py", "engine source"),
        ("runner/startup_errors.py", None),
    ],
)
def test_our_own_source_changes_it(llama, monkeypatch, tmp_path, file, name):
    before, copy = ingredients(llama.model), shutil.copytree(PACKAGE, tmp_path / "copy")
    monkeypatch.setattr(cache_key, "_PACKAGE", copy)
    assert ingredients(llama.model) == before
    (copy / file).write_text((copy / file).read_text() + "\n")
    assert changed(before, ingredients(llama.model)) == {name} - {None}


@pytest.mark.parametrize("path", ["compiler", "runner/input_buffers.py"])
def test_a_missing_source_is_an_error(llama, monkeypatch, tmp_path, path):
    copy = shutil.copytree(PACKAGE, tmp_path / "copy")
    monkeypatch.setattr(cache_key, "_PACKAGE", copy)
    (copy / path).rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=f"{path} is missing"):
        ingredients(llama.model)


def test_every_setting_is_classed_as_in_or_out():
    classed = [*cache_key.SETTINGS_IN_KEY, *cache_key.SETTINGS_NOT_IN_KEY]
    assert sorted(classed) == sorted(field.name for field in dataclasses.fields(EngineConfig))


# These see compiled code only through what is in the key, or never.
SOURCES_NOT_IN_KEY = """
    __init__.py __main__.py llm.py async_llm.py errors.py api cli engine sampling scheduler server
    utils adapters/{__init__,adapter,loader,manager,mixing,sources,tokenizers}.py adapters/peft
    adapters/store/{__init__,host_cache,pinned_memory,pool_allocator,sharding,spill_file}.py
    adapters/{failures,hub,object_store,pins,remote_folder}.py adapters/store/copies.py replies
    distributed/{__init__,backends,executor,group,launch,messages,worker}.py
    kv_cache/{__init__,manager,page_pool,page_table,states}.py
    runner/{__init__,cuda_graphs,executor,memory,models,startup,startup_errors,vocabulary}.py
    images/{__init__,decoding,sources}.py runner/{images,pooling,sleep}.py
    adapters/{accounts,gate,plans,processors,tensor_source}.py
    speculation/{__init__,cost_model,draft_model,factory,model_proposer,ngram,policy}.py
    speculation/{proposer,speculator}.py
"""


def expand_braces(pattern):
    start, names, end = re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", pattern).groups()
    return [start + name + end for name in names.split(",")]


def test_every_source_file_is_classed_as_in_or_out():
    inside = [path for paths in cache_key.SOURCES.values() for path in paths]
    outside = [path for pattern in SOURCES_NOT_IN_KEY.split() for path in expand_braces(pattern)]
    classed = [file for path in inside + outside for file in cache_key.source_files(path)]
    linked = [file for name in ("ops", "passes") for file in cache_key.source_files(name)]
    assert sorted(classed) == sorted({*cache_key.source_files("."), *linked})


def test_no_setting_that_is_classed_as_out_changes_it(llama):
    config = EngineConfig(model=str(llama.model), device="cpu")
    expected = ingredients(llama.model)
    for name in cache_key.SETTINGS_NOT_IN_KEY:
        default, kind = getattr(config, name), config.__annotations__[name]
        kind, *_ = typing.get_args(kind) or (kind,)
        others = {bool: not default, str: "dummy", int: 1, float: 1}
        choices = {"generation_config": "auto", "logprobs_mode": "processed_logprobs"}
        choices["allowed_media_domains"] = ["example.com"]
        other = choices.get(name) or others.get(kind, {"temperature": 0.5})
        assert other != default
        assert ingredients(llama.model, **{name: other}) == expected, name


def test_what_the_program_tells_the_compilers_changes_it(llama, monkeypatch):
    before = ingredients(llama.model)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/elsewhere")
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "1")
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    expected = {"TORCHINDUCTOR_MAX_AUTOTUNE", "float32 matmul precision"}
    with inductor_config.patch(emulate_precision_casts=True):
        found = changed(before, ingredients(llama.model))
        assert found == expected | {"inductor.emulate_precision_casts"}
    assert changed(before, ingredients(llama.model)) == expected


def test_a_process_that_has_compiled_has_a_fresh_ones_settings(llama):
    llama.engine(compile=True)
    assert torch.compile(lambda x: x + 1)(torch.ones(1)) == 2
    assert [name for name in ingredients(llama.model) if name.startswith("inductor.")] == []


def test_a_config_field_is_not_left_out_for_its_ending(llama, tmp_path):
    other = edited_copy(llama.model, tmp_path / "other", activation_name="x", unsloth_version="1")
    assert changed(ingredients(llama.model), ingredients(other)) == {"config.activation_name"}
