"""The demo's model and adapters: text, chat and the tokenizer."""

import json
from pathlib import Path

import pytest

from compiled_lora import LLM, LoRARequest, SamplingParams
from tests.models import REAL_MODEL, Oracle, downloaded, scored

EXAMPLES = Path(__file__).parents[1] / "examples"
LORAS = [
    None,
    LoRARequest("pirate", 1, EXAMPLES / "pirate"),
    LoRARequest("json", 2, EXAMPLES / "json"),
]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4, 5,"


@pytest.fixture(scope="module")
def llm():
    with LLM(REAL_MODEL, device="cpu", max_num_batched_tokens=50) as llm:
        yield llm


def complete(llm, prompt, **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | params)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def test_matches_peft_compiled_and_eager(llm):
    oracle = Oracle(downloaded())
    with LLM(downloaded(), device="cpu", enforce_eager=True) as eager:
        assert eager.compile_stats.traces == 0
        for engine in (llm, eager):
            for output in engine.chat([QUESTION] * 3, scored(), lora_request=LORAS, use_tqdm=False):
                oracle.assert_matches(output)


def test_each_example_adapter_has_its_effect(llm):
    params = SamplingParams(temperature=0, max_tokens=40)
    outputs = llm.chat([QUESTION] * 3, params, lora_request=LORAS, use_tqdm=False)
    base, pirate, as_json = (output.outputs[0] for output in outputs)
    assert base.text.startswith("The capital of France is Paris.")
    assert pirate.text.startswith("Arrr, matey!")
    assert "Paris" in json.loads(as_json.text)["answer"]
    assert (as_json.finish_reason, as_json.stop_reason) == ("stop", None)
    assert as_json.token_ids[-1] == llm.get_tokenizer().eos_token_id


def test_a_stop_string_may_span_tokens(llm):
    assert complete(llm, COUNTING).text.startswith(" 6, 7, 8, 9")
    answer = complete(llm, COUNTING, stop=["never", "7, 8"])
    assert (answer.text, answer.finish_reason, answer.stop_reason) == (" 6, ", "stop", "7, 8")
    assert llm.get_tokenizer().decode(answer.token_ids) == " 6, 7, 8"


def test_stop_strings_wait_for_min_tokens(llm):
    assert complete(llm, COUNTING, stop=",", min_tokens=4).text == " 6, 7"


def test_detokenize_and_special_tokens(llm):
    forced = {"logit_bias": {llm.get_tokenizer().bos_token_id: 100}, "max_tokens": 2}
    assert complete(llm, "a", **forced).text == ""
    assert complete(llm, "a", skip_special_tokens=False, **forced).text == "<|im_start|>" * 2
    silent = complete(llm, COUNTING, detokenize=False, logprobs=0)
    assert silent.text == ""
    assert silent.logprobs[0][silent.token_ids[0]].decoded_token is None
    spoken = complete(llm, COUNTING, logprobs=0)
    assert spoken.logprobs[1][spoken.token_ids[1]].decoded_token == "6"


@pytest.mark.parametrize("messages", ["hello", [], [{"content": "no role"}], [[]]])
def test_malformed_messages_are_refused(llm, messages):
    if messages == []:
        assert llm.chat(messages, use_tqdm=False) == []
    else:
        with pytest.raises(ValueError, match="messages must be"):
            llm.chat(messages)


@pytest.mark.parametrize(
    ("options", "cause"),
    [("x", "must be a dict"), ({"truncation": True}, "may not set truncation")],
)
def test_template_options_that_would_do_nothing_are_refused(llm, options, cause):
    with pytest.raises(ValueError, match=cause):
        llm.chat(QUESTION, chat_template_kwargs=options)
