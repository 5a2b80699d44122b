import numpy as np
import pytest
import torch

from compiled_lora import LoRAMix, LoRARequest, RequestError, SamplingParams


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"seed": "1"},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": [""]},
        {"stop": "x", "detokenize": False},
        {"stop_token_ids": [-1]},
        {"logprobs": True},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"logit_bias": {1: float("inf")}},
        {"ignore_eos": "yes"},
        {"stop": 5},
        {"stop": b"x"},
        {"stop_token_ids": 0},
        {"stop_token_ids": np.array([0.5])},
        {"logit_bias": [1]},
        {"max_tokens": -(10**5000)},
        {"temperature": "x" * 9999},
        {"guided_json": {}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_bad_sampling_field_is_named(fields):
    with pytest.raises(RequestError, match=next(iter(fields))) as caught:
        SamplingParams(**fields)
    assert caught.value.param == next(iter(fields))
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("array", [np.array, torch.tensor, tuple, set])
def test_any_collection_of_stop_tokens_is_used(array):
    assert SamplingParams(stop_token_ids=array([0])).stop_token_ids == [0]
    assert SamplingParams(stop_token_ids=array([0, 1])).stop_token_ids == [0, 1]


def test_the_base_models_name_goes_by_keyword():
    lora = LoRARequest("a", 1, "path", base_model_name="org/base")
    assert (lora.base_model_name, lora.load_inplace) == ("org/base", False)


def test_bad_adapter_requests():
    lora = LoRARequest("a", 1, "path")
    for make, message in (
        (lambda: LoRARequest("a", 0, "path"), "lora_int_id"),
        (lambda: LoRARequest("a", 1, ""), "lora_path"),
        (lambda: LoRARequest("a", 1, "path", "org/base"), "load_inplace .*, not 'org/base'"),
        (lambda: LoRAMix(5), "pairs"),
        (lambda: LoRAMix([]), "at least one"),
        (lambda: LoRAMix([lora]), "pairs"),
        (lambda: LoRAMix([(lora, float("nan"))]), "scale of 'a'"),
    ):
        with pytest.raises(RequestError, match=message):
            make()
