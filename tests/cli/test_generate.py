import json
import os
from unittest import mock

import pytest

from compiled_lora import CompletionOutput, ConfigError
from compiled_lora.cli import build_parser, generate, main
from compiled_lora.cli.adapter_flags import parse_adapters
from compiled_lora.errors import RequestError
from tests.damaged_json import DEEP, damaged
from tests.models import downloaded
from tests.test_real_model import EXAMPLES

ADAPTERS = ["--lora-modules", f"pirate={EXAMPLES / 'pirate'}", f"json={EXAMPLES / 'json'}"]


def command():
    return ["generate", downloaded(), "--enforce-eager", "--device", "cpu", "--max-tokens", "8"]


def test_the_base_and_each_adapter_answer(capsys):
    main([*command(), *ADAPTERS, "--prompt", "What is the capital of France?"])
    _, question, base, pirate, as_json = capsys.readouterr().out.splitlines()
    assert question == "> What is the capital of France?"
    assert base.startswith("[base] The capital of France is Paris")
    assert pirate.startswith("[pirate] Arrr")
    assert as_json.startswith('[json] {"answer"')


def test_a_file_of_prompts(tmp_path, capsys):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(
        b'\xef\xbb\xbf{"prompt": "1, 2, 3,", "adapter": null}\r\n\r\n{"prompt": "a"}\r\n'
    )
    main([*command(), *ADAPTERS, "--input", str(path), "--raw"])
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [answer["adapter"] for answer in answers] == [None, None, "pirate", "json"]
    assert answers[0]["text"].startswith(" 4, 5")


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        (["--lora-modules", "nameless"], '{"prompt": "a"}', "NAME=PATH"),
        (["--lora-modules", "a=x", "a=y"], '{"prompt": "a"}', "is taken"),
        (["--max-num-seqs", "0"], '{"prompt": "a"}', "max_num_seqs"),
        ([], "not json", "line 1: expected one JSON object a line"),
        ([], '{"prompt": "a", "adapter": "sql"}', "no adapter 'sql'"),
        ([], '{"prompt": "a", "n": 2}', r"not supported: \['n'\]"),
        pytest.param([], DEEP, "line 1: it is nested too deeply", id="deep"),
        pytest.param(["--lora-modules", f'{{"name": {DEEP}}}'], "", "too deeply", id="deep flag"),
        (["--lora-modules", r'{"name": "\ud800", "path": "a"}'], "", "surrogates"),
        ([], r'{"prompt": "\ud83d"}', "line 1: .*surrogates"),
        ([], '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ([], "", "no prompts"),
    ],
)
def test_a_mistake_gives_one_message(tmp_path, arguments, line, message):
    (tmp_path / "in.jsonl").write_text(line)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main([*command(), "--input", str(tmp_path / "in.jsonl"), *arguments])


@pytest.fixture
def engine(monkeypatch):
    """Stands in for the `LLM` that the command starts."""
    start = mock.MagicMock()
    monkeypatch.setattr(generate, "start_llm", start)
    return start.return_value.__enter__.return_value.llm_engine


def ended(index, text, finish_reason="stop", stop_reason=None):
    answer = CompletionOutput(0, text, [], 0, None, finish_reason, stop_reason)
    return mock.Mock(request_id=str(index), outputs=[answer])


def test_answers_are_printed_in_order_as_soon_as_they_can_be(engine, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n' * 4)
    seen = []

    def run(_):
        for index in (1, 0, 3, 2):
            yield ended(index, str(index))
            lines = (tmp_path / "out").read_text().splitlines()
            seen.append("".join(json.loads(line)["text"] for line in lines))

    engine.run_to_completion.side_effect = run
    with (tmp_path / "out").open("w") as out, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", out)
        main([*command(), "--input", str(tmp_path / "in.jsonl")])
    assert seen == ["", "01", "01", "0123"]


@pytest.mark.parametrize("as_json", [False, True])
def test_an_answer_that_failed_is_reported_and_the_others_are_kept(engine, capsys, as_json):
    answers = [ended(0, "a"), ended(1, "b", "error", "NaN"), ended(2, "c", "length")]
    engine.run_to_completion.return_value = (answer for answer in answers)
    with pytest.raises(SystemExit, match=r"^error: \[pirate\] failed on 'Hi': NaN$"):
        main([*command(), *ADAPTERS, "--prompt", "Hi", *["--json"] * as_json])
    lines = capsys.readouterr().out.splitlines()
    if as_json:
        found = [(each["text"], each.get("stop_reason")) for each in map(json.loads, lines)]
        assert found == [("a", None), ("b", "NaN"), ("c", None)]
    else:
        assert lines[2:] == ["[base] a", "[pirate] b", "[json] c"]


def assert_is_one_short_line(error):
    assert str(error).isprintable()
    assert len(str(error)) < 600


def test_any_file_gives_prompts_or_a_short_error(engine, tmp_path):
    path = tmp_path / "in.jsonl"
    options = build_parser().parse_args([*command(), *ADAPTERS, "--raw", "--input", str(path)])
    engine.run_to_completion.side_effect = lambda requests: (
        ended(request.request_id, request.prompt.encode().hex()) for request in requests
    )
    num_refused = 0
    for line in damaged({"prompt": "Hi", "adapter": "pirate"}):
        path.write_bytes(line)
        try:
            generate.run(options)
        except RequestError as error:
            assert_is_one_short_line(error)
            num_refused += 1
    assert num_refused > engine.run_to_completion.call_count > 0


def test_any_json_in_the_flag_gives_an_adapter_or_a_short_error():
    found = []
    for entry in damaged({"name": "a", "path": "b", "base_model_name": "c"}):
        try:
            found += parse_adapters([os.fsdecode(entry)], ["base"]).items()
        except ConfigError as error:
            assert_is_one_short_line(error)
    assert found
    assert all(name.encode() and os.fsencode(path) for name, path in found)
