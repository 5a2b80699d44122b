import torch

from compiled_lora.kv_cache.spec import AttentionSpec, HiddenStateSpec, LayerGroup, group_layers
from compiled_lora.kv_cache.storage import allocate_kv_cache, page_bytes


def test_a_models_layers_are_grouped_by_their_window(tiny):
    decoder = tiny("qwen2").engine().llm_engine.core.executor.runner.decoder
    names = tuple(f"model.layers.{index}.self_attn" for index in range(3))
    assert decoder.kv_cache_groups == [
        LayerGroup(AttentionSpec(num_kv_heads=2, head_size=16), names[:2]),
        LayerGroup(AttentionSpec(num_kv_heads=2, head_size=16, sliding_window=20), names[2:]),
    ]


def test_storage_takes_what_its_pages_are_said_to_cost():
    specs = {"a": AttentionSpec(2, 8), "b": HiddenStateSpec(5), "c": AttentionSpec(2, 8)}
    groups = group_layers(specs)
    assert page_bytes(groups, torch.float16) == 64 * 2 * (2 * 2 * 2 * 8 + 5)
    cache = allocate_kv_cache(groups, 3, torch.float16, torch.device("cpu"))
    assert {name: layer.spec for name, layer in cache.items()} == specs
    total = sum(tensor.nbytes for layer in cache.values() for tensor in layer.tensors.values())
    assert total == (3 + 1) * page_bytes(groups, torch.float16)
