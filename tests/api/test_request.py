import pytest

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
    ],
    ids=str,
)
def test_a_bad_sampling_field_is_named(fields):
    with pytest.raises(RequestError, match=next(iter(fields))) as caught:
        SamplingParams(**fields)
    assert caught.value.param == next(iter(fields))


def test_bad_adapter_requests():
    lora = LoRARequest("a", 1, "path")
    for make, message in (
        (lambda: LoRARequest("a", 0, "path"), "lora_int_id"),
        (lambda: LoRARequest("a", 1, ""), "lora_path"),
        (lambda: LoRAMix([]), "at least one"),
        (lambda: LoRAMix([lora]), "pairs"),
        (lambda: LoRAMix([(lora, float("nan"))]), "scale of 'a'"),
    ):
        with pytest.raises(RequestError, match=message):
            make()
