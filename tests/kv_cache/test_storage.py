import pytest
import torch

from compiled_lora.kv_cache.layout import lay_out
from compiled_lora.kv_cache.manager import Paging
from compiled_lora.kv_cache.spec import (
    AttentionSpec,
    HiddenStateSpec,
    KVScales,
    RecurrentSpec,
    SharedAttentionSpec,
    StateSpec,
)
from compiled_lora.kv_cache.storage import (
    FP8_STORAGE,
    allocate_kv_cache,
    page_bytes,
    state_slot_bytes,
)


def every_sixth_is_full(num_layers, windowed, full):
    return {
        f"layer{index}": AttentionSpec(*windowed, sliding_window=1024)
        if (index + 1) % 6
        else AttentionSpec(*full)
        for index in range(num_layers)
    }


MODELS = {
    "Gemma 3 27B": every_sixth_is_full(62, (16, 128, 128), (16, 128, 128)),
    "Gemma 4 31B": every_sixth_is_full(60, (16, 256, 256), (4, 512, 512)),
}


def allocate(specs, dtype=torch.float16, kv_scales=None):
    return allocate_kv_cache(specs, lay_out(specs), 3, 2, dtype, torch.device("cpu"), kv_scales)


def test_a_models_layers_are_grouped_by_their_window(tiny):
    decoder = tiny("qwen2").engine().llm_engine.core.executor.runner.decoder
    assert decoder.page_layout.windows == (0, 0, 20)
    assert lay_out(decoder.spec.kv_cache, frees_windows=False).windows == (0,)


def test_storage_takes_what_its_pages_and_slots_are_said_to_cost():
    states = (StateSpec((3, 7), "float16"), StateSpec((2, 4, 4), "float32"))
    specs = {"a": AttentionSpec(2, 8, 4), "b": HiddenStateSpec(5), "c": RecurrentSpec(states)}
    specs["d"] = SharedAttentionSpec("a")
    page, slot = page_bytes(lay_out(specs), torch.float16), state_slot_bytes(specs)
    assert (page, slot) == (64 * 2 * (2 * 8 + 2 * 4 + 5), 2 * 21 + 4 * 32)
    cache = allocate(specs)
    tensors = {t for layer in cache.values() for t in (*layer.tensors.values(), *layer.states)}
    assert sum(tensor.nbytes for tensor in tensors) == (3 + 1) * page + (2 + 1) * slot
    assert [layer.is_shared for layer in cache.values()] == [False, False, False, True]


@pytest.mark.gpu
def test_a_gpus_pages_keep_nothing_of_what_their_memory_held():
    specs = {"a": AttentionSpec(2, 8, 4)}

    def tensors():
        cache = allocate_kv_cache(specs, lay_out(specs), 3, 0, torch.float16, torch.device("cuda"))
        return list(cache["a"].tensors.values())

    poisoned = [tensor.fill_(torch.nan).data_ptr() for tensor in tensors()]
    again = tensors()
    assert [tensor.data_ptr() for tensor in again] == poisoned
    assert not any(tensor.any() for tensor in again)


def test_an_fp8_cache_has_each_owners_scales_and_leaves_states_alone():
    specs = {"a": AttentionSpec(2, 8, 4), "b": AttentionSpec(2, 8, 4)}
    specs |= {"c": SharedAttentionSpec("b"), "d": RecurrentSpec((StateSpec((3,), "float16"),))}
    cache = allocate(specs, FP8_STORAGE, {"b": KVScales(0.5, 2.0), "c": KVScales(9.0, 9.0)})
    assert [cache[name].kv_scales.tolist() for name in "abc"] == [[1, 1], [0.5, 2], [0.5, 2]]
    assert cache["d"].states[0].dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.float16, FP8_STORAGE])
def test_no_two_tensors_of_a_group_overlap(dtype):
    cache = allocate(every_sixth_is_full(14, (3, 8, 4), (1, 12, 12)), dtype)
    for group in {layer.group for layer in cache.values()}:
        own = [
            t for layer in cache.values() if layer.group == group for t in layer.tensors.values()
        ]
        for index, tensor in enumerate(own):
            tensor.fill_(index)
        assert all((t == index).all() and t.data_ptr() % 16 == 0 for index, t in enumerate(own))


@pytest.mark.parametrize("model", MODELS)
def test_windows_make_room_for_several_times_as_many_long_requests(model):
    def request_bytes(num_tokens, frees_windows):
        layout = lay_out(MODELS[model], frees_windows=frees_windows)
        paging = Paging(64, layout.windows)
        return paging.pages_needed(num_tokens) * page_bytes(layout, torch.bfloat16)

    assert request_bytes(32_768, False) > 4 * request_bytes(32_768, True)
    assert request_bytes(500, True) < 1.07 * request_bytes(500, False)
