"""Text in and out of an engine whose tokenizer has byte fallback."""

import asyncio
import json
import shutil
import time
from unittest import mock

import pytest
import tokenizers
import transformers

from compiled_lora import LLM, LoRARequest, RequestError, SamplingParams
from compiled_lora.api.request import Request
from compiled_lora.server.answers import Answers
from compiled_lora.server.backend import JobStream
from compiled_lora.server.config import ServingConfig
from compiled_lora.server.messages import Progress, PromptInfo
from compiled_lora.server.protocols.completions import CompletionRequest
from compiled_lora.server.protocols.generation import Served
from compiled_lora.utils.gc_control import gc_paused
from tests.tiny_tokenizers import pieces

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def llm(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny().model, tmp_path_factory.mktemp("pieces") / "model")
    pieces().save_pretrained(folder)
    with LLM(folder, compile=False, device="cpu") as llm:
        yield llm


def forcing(name, **params):
    bias = {pieces().convert_tokens_to_ids(name): 100}
    return SamplingParams(**{"logit_bias": bias, "max_tokens": 2} | params)


def text_of(outputs):
    return outputs[0].outputs[0].text


def test_a_hot_answer_is_the_tokenizers_decoding(llm):
    params = SamplingParams(n=24, temperature=5, max_tokens=40, ignore_eos=True, seed=0)
    (output,) = llm.chat(CHAT, params)
    expected = llm.get_tokenizer().decode([a.token_ids for a in output.outputs], True)
    assert [answer.text for answer in output.outputs] == expected
    assert any("\ufffd" in text for text in expected)


def test_only_a_reply_loses_its_first_space(llm):
    params = forcing("▁a")
    assert text_of(llm.chat(CHAT, params)) == "a a"
    assert text_of(llm.generate("üüüüx", params)) == " a a"
    continued = {"continue_final_message": True}
    assert text_of(llm.chat(CHAT, params, chat_template_kwargs=continued)) == " a a"


def test_a_chat_takes_text_parts(llm):
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    (output,) = llm.chat([CHAT[0] | {"content": parts}], forcing("a"))
    assert output.prompt == "<user>one\ntwo<assistant>"


def test_a_special_token_as_a_stop_string(llm):
    (answer,) = llm.generate("hi", forcing("<|end|>", stop=["<|end|>"]))[0].outputs
    assert (answer.text, answer.stop_reason, len(answer.token_ids)) == ("", "<|end|>", 1)


def test_an_adapter_that_changes_the_eos_token_stops_at_it(llm, adapter_copy):
    (adapter_copy / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    outputs = llm.generate(
        ["hi"] * 2, forcing("<|end|>"), lora_request=[LoRARequest("a", 1, adapter_copy), None]
    )
    assert [output.outputs[0].finish_reason for output in outputs] == ["stop", "length"]


def test_a_seed_of_minus_one_is_no_seed(llm):
    for seed, num_distinct in ((-1, 4), (-2, 1)):
        outputs = llm.generate(["hi"] * 4, SamplingParams(seed=seed, temperature=5))
        assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == num_distinct


@pytest.mark.parametrize(
    "ask", [LLM.generate, lambda llm, text: llm.chat([CHAT[0] | {"content": text}])]
)
def test_a_prompt_that_cannot_be_tokenised_is_refused_first(llm, ask):
    tokenizer = llm.get_tokenizer()
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        with pytest.raises(RequestError, match=r"4,194,3\d\d characters, .* max_model_len"):
            ask(llm, "word " * (2**22 // 5 + 1))
        with pytest.raises(RequestError, match=r"lone surrogate '\\ud800'"):
            ask(llm, "a\ud800")
    assert sum(len(call.args[0]) for call in encode.call_args_list) <= 2**14


def test_a_long_text_of_few_tokens_is_served(llm, adapter_copy):
    """An adapter's token that swallows spaces stands for any number of characters."""
    tokenizer = pieces()
    saved = {"319": {"content": "<|end|>", "rstrip": True, "special": True}}
    (adapter_copy / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": saved}))
    text = ("<|end|>" + " " * 121) * 400
    (output,) = llm.generate(text, forcing("a"), lora_request=LoRARequest("b", 2, adapter_copy))
    assert output.prompt_token_ids == [tokenizer.bos_token_id, *[319] * 400]


def test_a_tokenizer_that_fails_or_panics_harms_only_its_own_request(llm, adapter_copy):
    words = {word: index for index, word in enumerate(["a", "b", " "])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("(b+)+c"), "isolated")
    backend.decoder = tokenizers.decoders.Strip(" ", 1, 1)  # which panics on a lone space
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(adapter_copy)
    lora = LoRARequest("c", 3, adapter_copy)
    with pytest.raises(RequestError, match="the tokenizer cannot encode the prompt"):
        llm.generate("b" * 99 + "ac", lora_request=lora)
    params = SamplingParams(logit_bias={2: 100}, max_tokens=2, ignore_eos=True)
    engine = llm.llm_engine
    engine.add_request("panics", "a", params, lora_request=lora)
    engine.add_request("other", "a", params)
    last = {}
    while engine.has_unfinished_requests():
        last |= {output.request_id: output.outputs[0] for output in engine.step()}
    assert (last["panics"].finish_reason, last["other"].finish_reason) == ("error", "length")
    assert "the tokenizer cannot decode the ids [2]" in last["panics"].stop_reason


def test_the_cost_of_many_answers_is_linear(llm):
    @gc_paused()
    def seconds(n):
        (state,) = core.prepare([Request("a", "hi", SamplingParams(n=n, max_tokens=1))])
        core.discard([state])
        start = time.thread_time()
        for sequence in state.sequences:
            sequence.token_ids.append(5)
            state.read_token(sequence)
            assert len(state.take_deltas()) == 1
        return time.thread_time() - start

    core = llm.llm_engine.core
    assert seconds(10_000) < 10 * 3 * seconds(1000)


def complete(llm, *, is_aborted=False, **body):
    """The choices that the server would send, from each step's deltas."""
    request = CompletionRequest.parse(json.dumps(body).encode())
    config = ServingConfig("base", {}, ["base"], {})
    job = request.job(Served(config))
    core = llm.llm_engine.core
    (state,) = core.prepare([Request("a", job.prompts[0], job.params)])
    stream = JobStream(0, job)
    stream.prompts = [PromptInfo(0, state.prompt_text() if job.echo else "")]
    core.submit([state])
    if is_aborted:
        core.abort([state])
        stream.events.put_nowait(Progress(0, 0, state.take_deltas()))
    while not state.finished:
        if core.step() and (job.stream or state.finished):
            stream.events.put_nowait(Progress(0, 0, state.take_deltas()))
    return asyncio.run(choices_from(request.writer(Answers(stream), config), job))


async def choices_from(writer, job):
    if not job.stream:
        return json.loads(await writer.whole())["choices"]
    *events, _, _ = "".join([text async for text in writer.stream()]).split("\n\n")
    return [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]


def test_a_prompt_that_is_only_scored_shows_an_abort_and_not_its_dropped_token(llm):
    body = {"prompt": "a b", "echo": True, "logprobs": 1, "max_tokens": 0}
    (aborted,) = complete(llm, is_aborted=True, **body)
    assert (aborted["finish_reason"], aborted["logprobs"]["tokens"]) == ("abort", [])

    bias = forcing("▁c").logit_bias
    (scored,) = complete(llm, **body, logit_bias=bias, stop_token_ids=list(bias))
    assert (scored["text"], scored["finish_reason"], scored["stop_reason"]) == (
        "a b",
        "length",
        None,
    )


@pytest.mark.parametrize("as_ids", [False, True])
def test_the_logprobs_of_an_echo_over_bytes(llm, as_ids):
    prompt = pieces().encode("a ü b") if as_ids else "a ü b"
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 2}
    (choice,) = complete(llm, **body, logit_bias=forcing("▁c").logit_bias)
    logprobs = choice["logprobs"]
    names = ["<s>", " a", " ", r"bytes:\xc3", r"bytes:\xbc", " b", " c", " c"]
    assert logprobs["tokens"] == names
    assert (choice["text"], logprobs["text_offset"]) == (
        ("<s> a ü b c c", [0, 3, 5, 6, 6, 7, 9, 11])
        if as_ids
        else ("a ü b c c", [0, 0, 1, 2, 2, 3, 5, 7])
    )
    scored = zip(names, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    for name, own, top in list(scored)[1:]:
        assert top[name] == own
        assert len(top) >= 20


def test_streamed_offsets_are_those_of_the_whole_answer(llm):
    body = {"prompt": "hi", "logprobs": 0, "max_tokens": 60, "temperature": 5, "n": 12, "seed": 0}
    body |= {"stop": ["\n", "ab"]}
    streamed = complete(llm, **body, stream=True)
    for whole in complete(llm, **body):
        parts = [part for part in streamed if part["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        offsets = [offset for part in parts for offset in part["logprobs"]["text_offset"]]
        assert offsets == whole["logprobs"]["text_offset"]
        assert offsets[-1] <= len(whole["text"])
