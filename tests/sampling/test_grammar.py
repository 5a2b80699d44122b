"""JSON schemas: enforced, or refused briefly and by their cause."""

import json
import random
from pathlib import Path

import pydantic
import pytest
import transformers

from compiled_lora import RequestError, StructuredOutputsParams
from compiled_lora.sampling import grammar as grammar_module
from compiled_lora.sampling.grammar import GrammarMatcher, convert_tokenizer
from compiled_lora.sampling.grammar_check import GrammarChecker, GrammarSource
from tests.models import downloaded


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(downloaded())


@pytest.fixture(scope="module")
def compile_schema(tokenizer):
    def compile_schema(schema):
        source = GrammarSource.of(StructuredOutputsParams(json=schema))
        return GrammarMatcher.compile(checker.grammar_of(source), converted, source.subject)

    checker = GrammarChecker()
    converted = convert_tokenizer(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    yield compile_schema
    checker.sandbox.close()


def chain(length, link=lambda reference: reference):
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "boolean"}}}


def optional(count):
    properties = {f"p{index}": {"type": "boolean"} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def inside(schema):
    return {"type": "object", "properties": {"a": schema}, "additionalProperties": False}


def of_field(kind):
    return pydantic.create_model("Model", field=(kind, ...)).model_json_schema()


def random_answer(grammar, tokenizer):
    rng, token_ids = random.Random(0), []
    while tokenizer.eos_token_id not in token_ids[-1:]:
        bits = f"{int.from_bytes(grammar.bitmasks()[0], 'little'):b}"[::-1]
        token_ids.append(rng.choice([token for token, bit in enumerate(bits) if bit == "1"]))
        if reason := grammar.accept(token_ids[-1]):
            return reason
    return json.loads(tokenizer.decode(token_ids[:-1]))


@pytest.mark.parametrize(
    ("schema", "is_valid"),
    [
        (chain(250), lambda answer: isinstance(answer, bool)),
        (chain(250, inside), lambda answer: answer.keys() <= {"a"}),
        (inside({"$ref": "#"}), lambda answer: answer.keys() <= {"a"}),
        (optional(600), lambda answer: answer.keys() <= optional(600)["properties"].keys()),
        ({"enum": [f"v{i}" for i in range(20_000)]}, lambda answer: int(answer[1:]) < 20_000),
    ],
    ids=["chain", "nested chain", "recursive", "optional", "enum"],
)
def test_large_schemas_are_enforced(compile_schema, tokenizer, schema, is_valid):
    assert is_valid(random_answer(compile_schema(schema), tokenizer))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(1200), r"\$refs go deeper than the limit of 256"),
        (chain(1200, inside), r"\$refs go deeper than the limit of 256"),
        (optional(20_000), "too large"),
        (of_field(set[str]), "uniqueItems"),
        (of_field(Path), "format: path"),
        ({"$ref": "#"}, r"\$ref leads only to itself"),
        (inside({"$ref": "#"}) | {"required": ["a"]}, r"\$ref that never ends"),
        ({"type": "array", "items": {"const": 1}, "minItems": 10**9}, "minItems"),
        ({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}, "pattern|time limit"),
        ({"description": "x" * 2**20}, "the limit is 1,048,576"),
        ({"type": "x" * 9999}, "type"),
        ({"const": "\ud800"}, "surrogate"),
        ({"const": {1, 2}}, "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_short_and_names_its_cause(compile_schema, schema, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        compile_schema(schema)
    assert len(str(caught.value)) < 500


def test_an_answer_whose_masks_are_slow_is_ended(compile_schema, tokenizer, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(grammar_module.time, "thread_time", lambda: next(clock) * 0.3)
    grammar = compile_schema({"type": "array", "items": {"type": "boolean"}, "minItems": 9})
    assert "limit of 0.02 s a token" in random_answer(grammar, tokenizer)
