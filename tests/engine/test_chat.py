"""Conversations through templates of every kind, and templates that must be stopped."""

import dataclasses
import enum
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from compiled_lora import RequestError
from compiled_lora.api.request import Chat
from compiled_lora.engine import chat
from compiled_lora.engine.chat import ChatRenderer
from compiled_lora.engine.images import NoImages
from tests.tiny_tokenizers import pieces

PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
LOOP = "{% for p in m.content %}{% if p.type == 'text' %}[{{ p.text }}]{% endif %}{% endfor %}"
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def render():
    renderer, usual = ChatRenderer(NoImages("it has no vision tower")), pieces()

    def render(template, content="hi", role="user", tokenizer=usual, before=(), **variables):
        messages = [*before, {"role": role, "content": content}]
        return renderer.render(Chat(messages, template, variables), tokenizer).text

    yield render
    renderer.sandbox.close()


def for_each(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}"


@pytest.mark.parametrize(
    ("body", "of_text", "of_parts"),
    [
        ("{{ m.content }}", "hi", "one\ntwo"),
        ("{{ bos_token + m.content | trim }}", "<s>hi", "<s>one\ntwo"),
        ("{{ m.content if m.content is string }}", "hi", "one\ntwo"),
        ("{{ m.content | tojson }}", '"hi"', '"one\\ntwo"'),
        (LOOP, "[hi]", "[one][two]"),
        ("{{ m.content | selectattr('type') | join(attribute='text') }}", "hi", "onetwo"),
        ("{{ m.content[0].text }}", "hi", "one\ntwo"),
        (LOOP.replace("p.text", "p.text | upper | indent"), "[HI]", "[ONE][TWO]"),
        ("{{ m.content[:2] }}", "hi", "on"),
        (f"{{{{ m.content if m.content is string }}}}{LOOP}", "hi", "[one][two]"),
    ],
)
def test_content_takes_the_shape_that_the_template_shows(render, body, of_text, of_parts):
    assert render(for_each(body)) == of_text
    assert render(for_each(body), PARTS) == of_parts


@pytest.mark.parametrize(
    "body", ["{{ m.content }}", "{{ m.content if m.content is string }}", LOOP]
)
@pytest.mark.parametrize(
    ("content", "usual_form"),
    [(PARTS[0], PARTS[:1]), (np.array(PARTS), PARTS), (42, "42"), (np.float32(0.5), "0.5")],
)
def test_other_forms_of_content_are_shown_as_the_usual_ones(render, body, content, usual_form):
    assert render(for_each(body), content) == render(for_each(body), usual_form)


def test_content_that_a_template_defines_reaches_it(render):
    assert render("{{ messages[0].content.blocks[0] }}", {"blocks": ["hi"]}) == "hi"


def test_each_role_has_its_own_shape_and_a_strict_order_is_kept(render):
    strict = "{{ raise_exception('order') if messages[0].role == 'assistant' }}"
    body = f"{{% if m.role == 'system' %}}{{{{ m.content + '.' }}}}{{% else %}}{LOOP}{{% endif %}}"
    before = [{"role": "developer", "content": PARTS}, {"role": "user", "content": "q"}]
    assert render(strict + for_each(body), "a", "assistant", before=before) == "one\ntwo.[q][a]"


@pytest.mark.parametrize("as_parts", [False, True])
@pytest.mark.parametrize(
    "passes",
    [
        "messages[0].role == 'system'",
        "messages[-1].role == 'user'",
        "tools[0].name",
        "messages | selectattr('role', 'eq', 'tool') | rejectattr('tool_call_id') | list == []",
    ],
)
def test_a_templates_own_checks_hide_no_content(render, passes, as_parts):
    def content(text):
        return [{"type": "text", "text": text}] if as_parts else text

    template = f"{{{{ raise_exception('no') if not ({passes}) }}}}{for_each(LOOP)}"
    roles = ["system", "user", "assistant", "tool", "assistant"]
    before = [{"role": role, "content": content(role[0]), "tool_call_id": "1"} for role in roles]
    text = render(template, content("?"), before=before, tools=[{"name": "f"}])
    assert text == "[s][u][a][t][a][?]"


def test_a_later_message_keeps_all_of_its_parts(render):
    before = [{"role": "user", "content": PARTS[:1]}]
    assert render(for_each("[{{ m.content[0].text }}]"), PARTS, before=before) == "[one][one\ntwo]"


def test_a_parts_field_that_the_template_reads(render):
    template = "{% set part = messages[0].content[0] %}{{ part.language }}: {{ part.text }}"
    assert render(template, [PARTS[0] | {"language": "en"}]) == "en: one"


def test_a_programs_own_types(render):
    role = enum.StrEnum("Role", ["user"]).user
    book = dataclasses.make_dataclass("Book", ["title"])("Emma")
    assert render("{{ messages[0].role }} {{ book.title }}", role=role, book=book) == "user Emma"


def test_a_tokenizer_that_renders_in_its_own_way(render):
    class Own(type(pieces())):
        def apply_chat_template(self, *arguments, **options):
            return super().apply_chat_template(*arguments, **options, opening=len(self))

    tokenizer = pieces()
    tokenizer.__class__ = Own
    assert render(None, PARTS, tokenizer=tokenizer) == "<user>one\ntwo<assistant>320"
    with pytest.raises(RequestError, match="refused the messages: no"):
        render("{{ raise_exception('no') }}", tokenizer=tokenizer)


def test_tools_and_their_results_reach_the_template(render):
    def add(a: int):
        """Adds.

        Args:
            a: A number.
        """

    template = "{{ tools[0].function.name }} {{ messages[0].content | tojson }}"
    assert render(template, [{"sum": 3}], "tool", tools=[add]) == 'add [{"sum": 3}]'


def test_a_template_by_its_file_or_its_name(render, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_text("{{ messages[0].content }}!", encoding="utf-8-sig")
    assert render(path) == render(str(path)) == render(path.read_text("utf-8")) == "hi!"
    tokenizer = pieces()
    tokenizer.chat_template = {"default": "{{ 1 }}", "rag": "{{ 2 }}", "tool_use": "{{ 3 }}"}
    assert [render(name, tokenizer=tokenizer) for name in (None, "rag")] == ["1", "2"]
    assert render(None, tokenizer=tokenizer, tools=[]) == "3"
    del tokenizer.chat_template["default"]
    with pytest.raises(RequestError, match=r"no default among \['rag', 'tool_use'\]"):
        render(None, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"template": "/no/such.jinja"}, "neither Jinja nor a readable file"),
        ({"template": 5}, "must be Jinja, a file or a name"),
        ({"template": "{{ 1 }}" + " " * 2**20}, "may have 1,048,576 characters"),
        ({"template": "{{ 1 // 0 }}"}, "division"),
        ({"template": "{{ raise_exception('x' * 9999) }}"}, r"messages: x{400}\.\.\.$"),
        ({"template": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"}, "recursion"),
        ({"template": "{{ " + "(" * 9999}, "recursion"),
        ({"template": "{{ messages[0].content * 10**10 }}"}, "512 MiB"),
        ({"template": "{{ 'xx' * (2**24 + add_generation_prompt) }}"}, "33,554,432 characters"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "it has no vision tower"),
        ({"content": [{"type": "video_url", "video_url": {}}]}, "type 'video_url' is not"),
        ({"content": b"hi"}, "content must be text, or a list of parts, not b'hi'"),
        ({"content": [{"type": "text"}]}, "a content part must be"),
        ({"content": [PARTS[0] | {"cache": 1}]}, "field 'cache' is not one that"),
        (
            {"template": "{{ raise_exception('no' + messages[0].content) }}", "content": PARTS},
            ": noone",
        ),
        ({"role": ["user"]}, "role must be text"),
        ({"opening": threading.Lock()}, "not plain data"),
        ({"tools": [lambda: 0]}, "a tool cannot be described"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(render, arguments, cause):
    with pytest.raises(RequestError, match=cause):
        render(**{"template": None} | arguments)
    assert render(None) == "<user>hi<assistant>"


def test_an_endless_template_is_stopped_and_holds_up_no_other(render):
    render(None)
    with ThreadPoolExecutor(4) as threads:
        start = time.monotonic()
        endless = [threads.submit(render, ENDLESS) for _ in range(4)]
        time.sleep(0.5)
        assert render(None) == "<user>hi<assistant>"
        assert not any(each.done() for each in endless)
    assert time.monotonic() - start < 2 * chat.MAX_SECONDS
    assert all("time limit of 5 s" in str(each.exception()) for each in endless)


def test_a_long_conversation_has_a_limit_of_its_own(render, monkeypatch):
    monkeypatch.setattr(chat, "MAX_SECONDS_IF_LONG", 1)
    with pytest.raises(RequestError, match="time limit of 1 s"):
        render(ENDLESS, before=[{"role": "user", "content": "q"}] * 256)


def test_a_fork_takes_none_of_its_parents_replies(render):
    render(None)
    if (child := os.fork()) == 0:
        try:
            os._exit(any(render(None, "child") != "<user>child<assistant>" for _ in range(200)))
        finally:
            os._exit(2)
    while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
        assert render(None) == "<user>hi<assistant>"
    assert ended[1] == 0
