"""Replies are split as their families write them. Each family's own template is the oracle."""

import json
import re
import time

import pytest

from compiled_lora import RequestError
from compiled_lora.api.parser_names import AUTO, REASONING_PARSERS, TOOL_CALL_PARSERS
from compiled_lora.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from tests.replies.conftest import QUESTION
from tests.replies.families import FAMILIES, function
from tests.tiny_tokenizers import TEMPLATE

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "units": {"type": "object", "properties": {"si": {"type": "boolean"}}},
    "zip": {"type": "string"},
}
TOOLS = [function("get-weather", **PROPERTIES), function("now")]
CALLS = [
    (
        "get-weather",
        {"city": ' "Zürich",\n  a: {b}', "days": 3, "units": {"si": True}, "zip": "8001"},
    ),
    ("now", {}),
]
GRANITE = "<|start_of_role|>{{ tools }}"
ONE_CALL_A_REPLY = ("llama", "gptoss")
ENDINGS = r"<\|im_end\|>|<\|eot_id\|>|</s>|<\|tool_response>|<\|call\|>|<\|return\|>|<turn\|>"


def history(calls, **fields):
    entries = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": e["id"], "content": f"Got {e['id']}"} for e in entries
    ]
    return [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": entries, **fields},
        *results,
    ]


def as_written(prepare, family, calls):
    """The reply with these calls, as the family's template writes it after the prompt."""
    prompt = prepare(family, tools=TOOLS).prompt.text
    whole = prepare(family, tools=TOOLS, messages=history(calls, reasoning="Hm.")).prompt.text
    begun = prompt[prompt.rindex("Well?") :]
    reply = whole[whole.rindex("Well?") :]
    if not reply.startswith(begun):  # the prompt closes the reasoning, which the history shows
        return re.split(ENDINGS, re.split(r"</think>\s*|<channel\|>", reply, maxsplit=1)[-1])[0]
    return re.split(ENDINGS, reply.removeprefix(begun))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_come_back_from_what_the_template_makes_of_them(prepare, family):
    calls = CALLS[:1] if family.startswith(ONE_CALL_A_REPLY) else CALLS
    if family == "smollm3":  # whose history has no calls, so that we write them
        assert "tool_calls" not in prepare(family).tokenizer.chat_template
    text = as_written(prepare, family, calls)
    assert prepare(family, tools=TOOLS).parse(text) == ("Hm." if "Hm." in text else "", "", calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_history_of_parallel_calls_loses_nothing(prepare, family):
    text = prepare(family, tools=TOOLS, messages=history(CALLS)).prompt.text
    after = text[text.rindex("Well?") :]
    assert [
        word for word in ("Zürich", "now", "Got call_0", "Got call_1") if word not in after
    ] == []
    assert '\\"days\\"' not in after


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_short_anywhere_is_content(prepare, family):
    text = as_written(prepare, family, CALLS[:1])
    request = prepare(family, tools=TOOLS)
    for end in range(text.index("city"), text.rindex("8001") + 4, 7):
        _, content, calls = request.parse(text[:end])
        assert calls == []
        assert content.endswith(text[text.index("get-weather") : end])


@pytest.mark.parametrize(
    ("family", "text", "parsed"),
    [
        ("qwen3", "<think>\na\n\nb\n</think>\n\n Yes. \n", ("a\n\nb", " Yes. \n", [])),
        ("qwen3", "Write <think>x</think>.", ("", "Write <think>x</think>.", [])),
        ("qwen3", "<think>Not yet", ("Not yet", "", [])),
        (
            "qwen3",
            "<think><tool_call>{}</tool_call></think>a",
            ("<tool_call>{}</tool_call>", "a", []),
        ),
        ("qwen3_5_think", "a</think>\n\nb", ("a", "b", [])),
        ("qwen3_5_nothink", "<think>a</think>", ("", "<think>a</think>", [])),
        ("qwen2_5", "\n a \n", ("", "\n a \n", [])),
        (
            "qwen2_5",
            'So.\n\n<tool_call>{"name": }</tool_call>\n<tool_call>{"name": "now"}</tool_call>\n',
            ("", 'So.\n\n<tool_call>{"name": }</tool_call>', [("now", {})]),
        ),
        ("qwen2_5", '<tool_call>{"name": "now", "arguments": "{}"}', ("", "", [("now", {})])),
        ("llama3_1", '{"name": "Ada", "age": 3}', ("", '{"name": "Ada", "age": 3}', [])),
        ("llama3_1", '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        (GRANITE, '<tool_call>[{"arguments": {}, "name": "now"}]', ("", "", [("now", {})])),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=a>\nb\n</function><tool_call><function=g></function>",
            ("", "", [("f", {"a": "b"}), ("g", {})]),
        ),
        ("llama3_1", 'As in {"name": "now"}; ok', ("", 'As in {"name": "now"}; ok', [])),
        (
            "llama3_1",
            '<|python_tag|>{"name": "now", "parameters": {}}; '
            '{"name": "a", "parameters": {"b": ";"}}',
            ("", "", [("now", {}), ("a", {"b": ";"})]),
        ),
        ("mistral_medium_3_5", "So.[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}", ("", "So.", [("now", {})])),
        (
            "gptoss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            ("a", "b", []),
        ),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            ("", "Wait.", [("now", {})]),
        ),
        ("gemma4", "<|channel>thought\na\n<channel|>b", ("a", "b", [])),
    ],
)
def test_a_reply_is_split(prepare, family, text, parsed):
    assert prepare(family, tools=TOOLS).parse(text) == parsed


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": "\\ud800"}', "[1]", "[" * 5000])
def test_arguments_that_no_client_could_read_stay_content(prepare, arguments):
    text = f'<tool_call>{{"name": "now", "arguments": {arguments}}}</tool_call>'
    assert prepare("qwen2_5", tools=TOOLS).parse(text) == ("", text, [])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gemma4", "llama3_1", "gptoss"])
def test_arguments_may_have_any_name_and_quote_the_tags(prepare, family):
    code = 'if "</tool_call>" in x:\n    y = "<a></parameter></function>"  # {b: 1, -c: 2}'
    calls = [("now", {"-n": code, "file.path": "a"})]
    assert prepare(family, tools=TOOLS).parse(as_written(prepare, family, calls))[2] == calls


@pytest.mark.usefixtures("frozen_heap")
def test_a_call_costs_nothing_for_the_tools_that_it_leaves_alone(prepare):
    tool = function("f", **{f"p{index}": {"$ref": "#/$defs/A"} for index in range(3000)})
    tool["function"]["parameters"]["$defs"] = {"A": {"anyOf": [{"$ref": "#/$defs/A"}] * 3000}}
    request = prepare(TEMPLATE, {"tool_call_parser": "qwen3_coder"}, tools=[tool])
    start = time.thread_time()
    *_, calls = request.parse("<tool_call><function=f><parameter=p1>2</parameter></function>")
    assert (calls, time.thread_time() - start < 0.5) == ([("f", {"p1": 2})], True)


def test_gpt_oss_keeps_what_it_thought_and_said_before_a_call(prepare):
    for content in "Wait.", [{"type": "text", "text": "Wait."}]:
        messages = history(CALLS, reasoning="Hm.", content=content)
        assert re.search(r"Hm\.\s+Wait\.", prepare("gptoss", messages=messages).prompt.text)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_coding_agents_opening_messages_all_reach_the_model(prepare, family):
    def said(role, text):
        return {"role": role, "content": [{"type": "text", "text": text}]}

    later = [said("user", "Where"), said("system", "Reminder"), said("user", "What")]
    codex = prepare(family, instructions="First", input=[said("developer", "Second"), *later])
    system = ["x-anthropic-billing-header: cch=1;", "First", "Second"]
    claude = prepare(family, system=[{"type": "text", "text": t} for t in system], messages=later)
    assert re.search("First.*Second.*Where.*Reminder.*What", codex.prompt.text, re.DOTALL)
    assert claude.prompt.text == codex.prompt.text


def test_bare_arguments_are_cast_through_references(prepare):
    tool = function("f", a={"$ref": "#/$defs/A"}, b={"enum": [1, 2]}, c={"type": "string"})
    tool["function"]["parameters"]["$defs"] = {"A": {"type": "object"}}
    values = {"a": '{"x": 1}', "b": "1", "c": "1"}
    body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    text = f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
    *_, calls = prepare("qwen3_coder", tools=[tool]).parse(text)
    assert calls == [("f", {"a": {"x": 1}, "b": 1, "c": "1"})]


def test_tool_choice_none_and_a_single_call(prepare):
    text = as_written(prepare, "qwen3", CALLS)
    assert prepare("qwen3", tools=TOOLS, parallel_tool_calls=False).parse(text)[2] == CALLS[:1]
    unused = prepare("qwen3", tools=TOOLS, tool_choice="none")
    assert (unused.parse(text)[2], "get-weather" in unused.prompt.text) == ([], True)
    flags = {"exclude_tools_when_tool_choice_none": True}
    assert "get-weather" not in prepare("qwen3", flags, tools=TOOLS, tool_choice="none").prompt.text


def test_a_plain_chat_keeps_visible_tags_unless_it_is_asked_not_to(prepare):
    assert prepare("qwen3").prompt.reply is None
    assert prepare("gptoss", skip_special_tokens=False).prompt.reply is None
    for request in (
        prepare("qwen3", {"reasoning_parser": "auto"}),
        prepare("qwen3", reasoning_effort="high"),
        prepare(TEMPLATE, {"reasoning_parser": "deepseek_r1"}),
    ):
        assert request.parse("<think>a</think>b") == ("a", "b", [])
    assert prepare("gemma4").parse("<|channel>thought\na<channel|>b") == ("a", "b", [])


def test_reasoning_effort_reaches_the_template(prepare):
    assert "Reasoning: high" in prepare("gptoss", reasoning_effort="high").prompt.text
    assert prepare("qwen3", reasoning_effort="none").prompt.text.endswith("</think>\n\n")


def test_a_continued_message_may_be_inside_its_reasoning(prepare):
    def continuing(content):
        messages = [
            {"role": "user", "content": "<think>"},
            {"role": "assistant", "content": content},
        ]
        flags = {"reasoning_parser": "qwen3"}
        return prepare(TEMPLATE, flags, messages=messages, continue_final_message=True)

    assert continuing("<think>So").parse(" a</think>b") == (" a", "b", [])
    assert continuing("It is").parse(" a") == ("", " a", [])


def test_the_flag_names_the_models_format_and_not_an_adapters_own(prepare):
    flags, text = {"tool_call_parser": "hermes"}, '<tool_call>{"name": "now"}</tool_call>'
    assert prepare("llama3_1", flags, tools=TOOLS).parse(text)[2] == [("now", {})]
    assert prepare("llama3_1", flags, tools=TOOLS, is_adapters=True).parse(text)[2] == []


def test_a_template_that_shows_no_tools_refuses_them(prepare):
    with pytest.raises(RequestError, match="--tool-call-parser"):
        prepare("smollm2", tools=TOOLS)


@pytest.mark.parametrize("other", ["glm4moe", "glm5", "deepseekv3", "olmo3_instruct", "lfm2"])
def test_another_familys_calls_are_not_taken_for_ours(prepare, other):
    with pytest.raises(RequestError, match="--tool-call-parser"):
        prepare(other, tools=TOOLS)


def test_every_parsers_name_has_a_format():
    for names, formats in (TOOL_CALL_PARSERS, TOOL_FORMATS), (REASONING_PARSERS, REASONING_FORMATS):
        assert {*names} == {AUTO, *(name for each in formats for name in each.parser_names)}


SAVED = {
    "start_anchor": "<assistant>",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {
            "open_pattern": r"CALL (?P<name>\w+)\n",
            "close": "DONE",
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<bye>"},
    },
}


def test_a_tokenizers_own_response_template_is_followed(prepare):
    request = prepare(TEMPLATE, saved=SAVED, tools=[function("f", n={"type": "integer"})])
    assert request.parse("((a))b CALL f\nn: 3\nDONE<bye>") == ("a", "b", [("f", {"n": 3})])


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"open_pattern": "(a|aa)+$"}, "takes too long"),
        ({"open_pattern": "(?=a)", "close_pattern": "(?=a)"}, "takes too long"),
        (
            {"open": "!", "content": "xml-inline", "content_args": {"tag_pattern": "(a|aa)+$"}},
            "takes too long",
        ),
        ({"open_pattern": "((a{999}){999}){999}"}, "exceeds 65,536"),
        ({"open_pattern": "("}, "response_template is invalid"),
    ],
)
@pytest.mark.usefixtures("frozen_heap")
def test_a_harmful_response_template_costs_little(prepare, field, cause):
    start = time.thread_time()
    with pytest.raises(RequestError, match=cause):
        prepare(TEMPLATE, saved={"fields": {"tool_calls": field}}, tools=TOOLS).parse(
            f"!{'a' * 99}b"
        )
    assert time.thread_time() - start < 2


@pytest.mark.parametrize("family", ["qwen3_5_think", "llama3_1", "gptoss"])
@pytest.mark.parametrize("piece", [" ", "word", "\n"])
def test_a_long_reply_stays_within_the_time_limit(prepare, family, piece):
    reasoning, content, _ = prepare(family, tools=TOOLS).parse(f"a{piece * 10_000}b")
    assert reasoning + content == f"a{piece * 10_000}b"


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4", "llama3_1", "gptoss"])
def test_a_long_call_stays_within_the_time_limit(prepare, family):
    calls = [("now", {"text": "<b> ; {\n" * 2500})]
    text = as_written(prepare, family, calls)
    assert prepare(family, tools=TOOLS).parse(text)[2] == calls
