"""Structured output and the other fields that narrow or end an answer, through `LLM`."""

import functools
import json
import random
import re
import shutil

import pytest

from compiled_lora import (
    LLM,
    ConfigError,
    RepetitionDetectionParams,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from compiled_lora.scheduler.repetition import RepetitionDetector
from tests.tiny_tokenizers import byte_level

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1, "adaptive": False}
SCHEMA = {"type": "array", "items": {"enum": ["é", 1]}, "minItems": 1, "maxItems": 1}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny().model, tmp_path_factory.mktemp("constrained") / "model")
    byte_level().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=[None, DRAFTS], ids=["plain", "with drafts"])
def llm(model, request):
    with LLM(model, compile=False, device="cpu", speculative_config=request.param) as llm:
        yield llm


def answers(llm, prompt="abcabc", **params):
    params = SamplingParams(**{"n": 8, "max_tokens": 40, "temperature": 3, "seed": 0} | params)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def ids(text):
    return byte_level().encode(text)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["yes", 'a "no"\n', "語"]}, r'yes|a "no"\n|語'),
        ({"regex": r"[a-c]{3}/\d"}, r"[a-c]{3}/\d"),
        (
            {"grammar": 'root ::= item ("+" item)?\nitem ::= "a" | "(b)"'},
            r"(a|\(b\))(\+(a|\(b\)))?",
        ),
        ({"grammar": 'start: "<" WORD ">"\nWORD: /[ab]{1,2}/'}, "<[ab]{1,2}>"),
        ({"json": SCHEMA}, r'\[("é"|1)\]'),
        ({"json": json.dumps(SCHEMA)}, r'\[("é"|1)\]'),
    ],
    ids=["choice", "regex", "GBNF", "Lark", "schema", "schema as text"],
)
def test_an_answer_fits_its_constraint(llm, constraint, pattern):
    found = answers(llm, structured_outputs=StructuredOutputsParams(**constraint))
    assert [a.text for a in found if not re.fullmatch(pattern, a.text)] == []
    assert ({a.finish_reason for a in found}, len({a.text for a in found}) > 1) == ({"stop"}, True)


def test_a_json_object(llm):
    bias = dict.fromkeys(ids('}"'), 20)
    found = answers(
        llm,
        structured_outputs=StructuredOutputsParams(json_object=True),
        logit_bias=bias,
        temperature=0,
        n=1,
    )
    assert isinstance(json.loads(found[0].text), dict)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "list of texts"),
        ({"choice": "ab"}, "list of texts"),
        ({"regex": "(?=a)"}, "the regex cannot be enforced"),
        ({"regex": "((a{1000}){1000}){1000}"}, "the regex cannot be enforced"),
        ({"grammar": "root ::= missing"}, "the grammar cannot be enforced"),
        ({"grammar": f'start: {"(" * 50_000}"a"{")" * 50_000}'}, "the grammar cannot be enforced"),
        ({"json": "{"}, "the JSON schema cannot be enforced"),
        ({"regex": "a", "structural_tag": "{}"}, "structural_tag"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_by_its_cause(llm, constraint, cause):
    with pytest.raises(RequestError, match=cause):
        answers(llm, structured_outputs=StructuredOutputsParams(**constraint))


def test_allowed_tokens_and_bad_words_hold_together(llm):
    text = " ".join(a.text for a in answers(llm, allowed_token_ids=ids("abc")))
    assert (set(text), "aa" in text, "abc" in text) == (set("abc "), True, True)
    banned = answers(llm, allowed_token_ids=ids("abcd"), bad_words=["aa", "abc", "d"])
    text = " ".join(a.text for a in banned)
    assert ([word for word in ("aa", "abc", "d") if word in text], "abb" in text) == ([], True)
    choice = StructuredOutputsParams(choice=["ab", "cb"])
    assert {a.text for a in answers(llm, structured_outputs=choice, bad_words=["a"])} == {"cb"}


def test_a_bad_word_may_have_only_so_many_tokens(llm):
    with pytest.raises(RequestError, match="makes 1024 tokens, and may have 1 to 64"):
        llm.generate("a", SamplingParams(bad_words=["😀" * 256]))


def test_rules_that_leave_no_token_end_the_request_with_their_cause(llm):
    (answer,) = answers(llm, n=1, allowed_token_ids=ids("a"), bad_words=["aaa"])
    assert (answer.text, answer.finish_reason) == ("aa", "error")
    assert "bad_words" in answer.stop_reason


def test_a_loop_is_detected(llm):
    looping = {"n": 1, "allowed_token_ids": ids("ab"), "bad_words": ["aa", "bb"]}
    detection = RepetitionDetectionParams(max_pattern_size=3, min_count=4)
    (answer,) = answers(llm, **looping, repetition_detection=detection)
    assert (len(answer.text), answer.finish_reason) == (8, "repetition")
    assert answer.stop_reason == "repetition_detected"
    assert len(answers(llm, **looping, repetition_detection=detection, min_tokens=11)[0].text) == 11


@pytest.mark.parametrize(("longest", "shortest", "count"), [(1, 0, 2), (4, 2, 2), (5, 0, 3)])
def test_detection_agrees_with_its_definition(longest, shortest, count):
    detector = RepetitionDetector(RepetitionDetectionParams(longest, shortest, count))
    tokens = random.Random(0).choices(range(2), k=2000)
    sizes = range(max(shortest, 1), longest + 1)
    for end, token in enumerate(tokens, 1):
        seen = tokens[:end]
        assert detector.add(token) == any(seen[-n * count :] == seen[-n:] * count for n in sizes)


def test_a_stop_can_stay_in_the_text(llm):
    looping = {"n": 1, "allowed_token_ids": ids("ab"), "include_stop_str_in_output": True}
    assert answers(llm, **looping, stop="aab")[0].text.partition("aab")[1:] == ("aab", "")
    assert answers(llm, **looping, stop_token_ids=ids("b"))[0].text.lstrip("a") == "b"


def test_a_salt_keeps_a_cached_prefix_to_those_who_have_it(llm):
    def num_cached(**salt):
        prompt = {"prompt": "salted " * 20, **salt}
        return llm.generate(prompt, use_tqdm=False)[0].num_cached_tokens

    salts = [{"cache_salt": "a"}, {}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}]
    assert [num_cached(**salt) for salt in salts] == [0, 0, 0, 128, 128]


def test_a_prompt_may_be_a_list_of_ids(llm):
    prompts = [o.prompt_token_ids for given in ([5, 6], [[7], [8]]) for o in llm.generate(given)]
    assert prompts == [[5, 6], [7], [8]]


def test_a_chat_takes_tools_and_its_ending(llm):
    template = "{{ tools[0].name }}{{ messages[0].content }}{{ '!' if add_generation_prompt }}"
    messages = [{"role": "user", "content": "b"}]
    chat = functools.partial(llm.chat, messages, chat_template=template, tools=[{"name": "a"}])
    assert [chat()[0].prompt, chat(add_generation_prompt=False)[0].prompt] == ["ab!", "ab"]


def test_a_generation_config_gives_defaults_only_when_asked(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    given = {"do_sample": True, "temperature": 0.5, "top_k": 7, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text(json.dumps(given))

    def defaults(**settings):
        with LLM(folder, compile=False, device="cpu", **settings) as llm:
            return llm.get_default_sampling_params()

    assert defaults() == SamplingParams()
    asked = defaults(generation_config="auto", override_generation_config={"top_k": 2})
    assert asked == SamplingParams(temperature=0.5, top_k=2, max_tokens=3)
    with pytest.raises(ConfigError, match="num_beams"):
        defaults(override_generation_config={"num_beams": 2})
