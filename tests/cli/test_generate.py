import json

import pytest

from compiled_lora.cli import main
from tests.models import REAL_MODEL
from tests.test_real_model import EXAMPLES

COMMAND = ["generate", REAL_MODEL, "--enforce-eager", "--device", "cpu", "--max-tokens", "8"]
ADAPTERS = ["--lora-modules", f"pirate={EXAMPLES / 'pirate'}", f"json={EXAMPLES / 'json'}"]


def test_the_base_and_each_adapter_answer(capsys):
    main([*COMMAND, *ADAPTERS, "--prompt", "What is the capital of France?"])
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
    main([*COMMAND, *ADAPTERS, "--input", str(path), "--raw"])
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [answer["adapter"] for answer in answers] == [None, None, "pirate", "json"]
    assert answers[0]["text"].startswith(" 4, 5")


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        (["--lora-modules", "nameless"], '{"prompt": "a"}', "NAME=PATH"),
        (["--lora-modules", "a=x", "a=y"], '{"prompt": "a"}', "is taken"),
        (["--max-num-seqs", "0"], '{"prompt": "a"}', "max_num_seqs"),
        ([], "not json", "line 1"),
        ([], '{"prompt": "a", "adapter": "sql"}', "no adapter 'sql'"),
        ([], '{"prompt": "a", "n": 2}', "not supported: n"),
        ([], "", "no prompts"),
    ],
)
def test_a_mistake_gives_one_message(tmp_path, arguments, line, message):
    (tmp_path / "in.jsonl").write_text(line)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        main([*COMMAND, "--input", str(tmp_path / "in.jsonl"), *arguments])
