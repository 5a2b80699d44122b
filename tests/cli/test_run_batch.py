import json
import os
import re
import shutil
import signal
import tracemalloc
from unittest import mock

import psutil
import pytest
import yaml

from compiled_lora import SamplingParams
from compiled_lora.cli import main, serving_flags
from compiled_lora.server.batch import progress
from compiled_lora.server.batch import run as batch
from compiled_lora.server.batch.results import open_results
from compiled_lora.server.messages import ApiError
from compiled_lora.server.protocols.body import MAX_BYTES_WITH_IMAGES
from compiled_lora.server.protocols.routes import JOB_ROUTES
from tests.damaged_json import damaged
from tests.processes import finish, spawn
from tests.server.conftest import offline, text_model, wait_for  # noqa: F401
from tests.server.scripted import CITY, SCRIPTS, make_scripted


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


class Files:
    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.flags = ["-i", str(self.source), "-o", str(self.output)]

    def write(self, lines, end=b"\n"):
        encoded = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in lines)
        self.source.write_bytes(b"".join(line + end for line in encoded))

    def rows(self):
        rows = map(json.loads, self.output.read_bytes().splitlines())
        return sorted(rows, key=lambda row: row["line"])

    def num_rows(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def run(self):
        main(["run-batch", "model", *self.flags, "--max-num-seqs", "2"])


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


# With a real engine.


@pytest.mark.long
def test_a_job_survives_kill_9_of_either_process(files, text_model, offline, llama):  # noqa: F811
    loras = {"base": None, "given": llama.loras[0], "found": llama.loras[1]}
    root = files.source.parent / "root"

    shutil.copytree(llama.loras[1].lora_path, root / "found")
    fields = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    names = list(loras) * 50
    lines = [request(f"r{i}", model=n, prompt=f"{i}", **fields) for i, n in enumerate(names)]
    # Together these two ask for more answers than the queue holds.
    many = {"model": "base", "prompt": [[5]] * 17, "n": 128, "max_tokens": 1}
    lines += [
        request("many", **many),
        request("more", **many),
        request("lost", prompt="a", model="x"),
    ]
    files.write(lines)

    def start(max_num_seqs):
        flags = ["--served-model-name", "base", "--no-compile", "--device", "cpu"]
        flags += ["--lora-root", root, "--lora-modules", f"given={llama.loras[0].lora_path}"]
        flags += ["--kv-cache-memory-bytes", 2**25, "--max-num-seqs", max_num_seqs]
        return spawn("-m", "compiled_lora", "run-batch", text_model, *files.flags, *flags)

    def engine_once_rows_come(process):
        before = files.num_rows()
        wait_for(lambda: files.num_rows() >= before + 3, 120)
        children = psutil.Process(process.pid).children()
        return next(child for child in children if "spawn_main" in " ".join(child.cmdline()))

    with start(2) as first:
        engine_once_rows_come(first)
        first.send_signal(signal.SIGKILL)
        first.communicate(timeout=60)  # which ends once its engine has gone too
    with start(2) as second:
        engine_once_rows_come(second).kill()
        _, log = second.communicate(timeout=60)
    assert second.returncode == 1
    assert re.search(r"the engine has died\n.*\nerror: there is no row yet for \d+ lines", log)
    kept = files.output.read_bytes()
    with start(256) as third:
        _, log = third.communicate(timeout=240)
    assert third.returncode == 0, log
    assert log.endswith("WARNING 153 of 153 lines are done, 1 with an error\n")
    assert "it/s" not in log

    assert files.output.read_bytes().startswith(kept)
    rows = files.rows()
    assert [row["custom_id"] for row in rows] == [line["custom_id"] for line in lines]
    assert [row["response"]["status_code"] for row in rows] == [200] * 152 + [404]
    prompts, adapters = [f"{i}" for i in range(6)], [loras[name] for name in names[:6]]
    expected = offline.generate(prompts, SamplingParams(**fields), lora_request=adapters)
    texts = [row["response"]["body"]["choices"][0]["text"] for row in rows[:6]]
    assert texts == [output.outputs[0].text for output in expected]


def test_every_route_is_answered_from_a_file_of_flags(files, tmp_path):
    model, flags = make_scripted(tmp_path), tmp_path / "flags.yaml"
    settings = {"input_file": str(files.source), "output-file": str(files.output), "device": "cpu"}
    settings |= {"enforce-eager": True, "lora-root": str(tmp_path / "adapters")}
    flags.write_text(yaml.safe_dump(settings | {"kv-cache-memory-bytes": "16M"}))
    tool, chat = {"name": "weather"}, [{"role": "user", "content": "Weather?"}]
    bodies = {
        "/v1/completions": {"prompt": SCRIPTS["qwen3"][0][0], "max_tokens": 9},
        "/v1/chat/completions": {
            "messages": chat,
            "tools": [{"type": "function", "function": tool}],
        },
        "/v1/responses": {"input": chat, "tools": [{"type": "function", **tool}]},
        "/v1/messages": {
            "messages": chat,
            "max_tokens": 9,
            "tools": [{"input_schema": {"type": "object"}, **tool}],
        },
    }
    assert bodies.keys() == JOB_ROUTES.keys() - {"/v1/embeddings", "/classify"}
    lines = [request(url, url, model="qwen3", **body) for url, body in bodies.items()]
    files.write([*lines, request("a", "/v1/rerank"), request("b", prompt="a", stream=True)])
    finish(spawn("-m", "compiled_lora", "run-batch", "--config", flags, "--model", model))

    responses = [row["response"] for row in files.rows()]
    assert [each["status_code"] for each in responses] == [200] * 4 + [404, 400]
    text, chatted, response, message = (each["body"] for each in responses[:4])
    assert CITY in text["choices"][0]["text"]
    assert chatted["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == CITY
    assert response["output"][-1]["arguments"] == CITY
    assert message["content"][-1]["input"] == json.loads(CITY)


# With a stand-in, which answers with the body that it is given.


@pytest.fixture
def engine(monkeypatch):
    """It raises what `faults` has for a prompt."""
    engine = mock.Mock(faults={}, num_starts=0, num_answered=0)

    async def answer(_engine, _config, _url, data, _id):
        if fault := engine.faults.get(str(json.loads(data).get("prompt"))):
            raise fault
        engine.num_answered += 1
        return data

    def start(*_):
        engine.num_starts += 1
        return engine

    monkeypatch.setattr(serving_flags, "start_logging", lambda _: None)
    monkeypatch.setattr(batch, "WaitingEngineClient", start)
    monkeypatch.setattr(batch, "answer", answer)
    return engine


THREE = [request(name, prompt=name) for name in "abc"]


@pytest.mark.parametrize(
    ("line", "custom_id", "status", "cause"),
    [
        (b"not json", None, 400, "expected one JSON object a line (column 1"),
        (b"[]", None, 400, "not list"),
        ('{"custom_id": "é"}'.encode("cp1252"), None, 400, "save the file as UTF-8"),
        (b'{"custom_id": "x", "custom_id": "y"}', None, 400, "given twice"),
        (b"{}", None, 400, "custom_id must be text, and is missing"),
        (request(7), None, 400, "custom_id must be text, not 7"),
        (request("a"), None, 400, "line 1 has the custom_id 'a' already"),
        (request("x") | {"method": "GET"}, "x", 400, "method must be 'POST'"),
        (request("x") | {"body": "{}"}, "x", 400, "body must be an object"),
        (request("\ud800") | {"model": "m"}, "\ud800", 400, "not supported: ['model']"),
        pytest.param(b"x" * 3 * MAX_BYTES_WITH_IMAGES, None, 413, "33,554,432 bytes", id="long"),
    ],
)
def test_a_bad_line_gets_a_row_with_its_number(engine, files, line, custom_id, status, cause):
    files.write([THREE[0], b"", line, THREE[1]])
    files.run()
    first, bad, last = files.rows()
    assert (first["error"], last["error"], last["line"]) == (None, None, 4)
    assert (bad["custom_id"], bad["response"]["status_code"]) == (custom_id, status)
    assert bad["error"]["message"].startswith("line 3: ")
    assert cause in bad["error"]["message"]
    files.run()
    assert (files.rows(), engine.num_starts) == ([first, bad, last], 1)


def test_any_line_gets_exactly_one_row(engine, files):
    lines = [re.sub(b"[\r\n]", b" ", line) for line in damaged(THREE[0])]
    files.write(lines)
    files.run()
    numbers = [n for n, line in enumerate(lines, 1) if line.removeprefix(b"\xef\xbb\xbf").strip()]
    assert [row["line"] for row in files.rows()] == numbers


@pytest.mark.parametrize("end", [b"\r\n", b"\r", b" \n"])
def test_a_file_that_was_saved_again_is_the_same_job(engine, files, end):
    files.write(THREE[:2])
    files.run()
    files.write([b"\xef\xbb\xbf" + json.dumps(THREE[0]).encode(), *THREE[1:]], end)
    files.run()
    assert [row["response"]["body"]["prompt"] for row in files.rows()] == ["a", "b", "c"]
    assert engine.num_answered == 3


def test_an_output_that_was_cut_anywhere_is_finished(engine, files):
    files.write([THREE[0], THREE[0], THREE[1]])
    files.run()
    whole, rows = files.output.read_bytes(), files.rows()
    ends = [found.start() for found in re.finditer(b"\n", whole)]
    for size in {*range(0, len(whole), 37), *(end + more for end in ends for more in (-1, 0, 2))}:
        files.output.write_bytes(whole[:size])
        files.run()
        assert files.rows() == rows


@pytest.mark.parametrize(
    "fault",
    [
        ApiError(503, "the Hub is down"),
        ApiError(409, "written"),
        ApiError(403, "the store's token has expired"),
        KeyError("ours"),
    ],
)
def test_a_failure_that_may_pass_is_left_for_the_next_run(engine, files, fault, caplog):
    files.write([*THREE, THREE[1]])
    engine.faults["b"] = fault
    with pytest.raises(SystemExit, match="no row yet for 1 line:"):
        files.run()
    assert "line 2 is left for another run" in caplog.text
    engine.faults.clear()
    files.run()
    assert [row["custom_id"] for row in files.rows()] == ["a", "b", "c", None]


@pytest.mark.parametrize(
    ("lines", "added", "cause"),
    [
        (THREE[::-1], b'{"id": "batch_r', '"line": 1 answers another request'),
        (THREE[:2], b"", "rows for lines that the input lacks"),
        (THREE, b"my notes", "its line 4 is not a row"),
        (THREE, b'{"id": "vllm-1", "custom_id": "a", "error": null}\n', "its line 4 is not a row"),
        (THREE, None, "its line 4 is not a row of run-batch, or repeats one"),
    ],
)
def test_an_output_of_another_job_is_refused_untouched(engine, files, lines, added, cause):
    files.write(THREE)
    files.run()
    before = files.output.read_bytes()
    before += before if added is None else added
    files.output.write_bytes(before)
    files.write(lines)
    with pytest.raises(SystemExit, match=f"cannot resume .*{cause}"):
        files.run()
    assert files.output.read_bytes() == before


def test_files_that_cannot_serve_are_refused_before_the_engine_starts(engine, files):
    with pytest.raises(SystemExit, match="No such file"):
        files.run()
    files.write([b" "])
    with pytest.raises(SystemExit, match="holds no requests"):
        files.run()
    files.write(THREE)
    files.output.hardlink_to(files.source)
    with pytest.raises(SystemExit, match="are one file"):
        files.run()
    files.output.unlink()
    os.mkfifo(files.output)
    with pytest.raises(SystemExit, match="must be a plain file"):
        files.run()
    files.output.unlink()
    with open_results(files.output, []), pytest.raises(SystemExit, match="another run-batch"):
        files.run()
    assert engine.num_starts == 0


def test_progress_is_logged(engine, files, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    files.write(request(str(index)) for index in range(100))
    files.run()
    assert re.search(r" [1-9]\d of 100 lines are done, 0 with an error; .* left", caplog.text)


def test_memory_grows_neither_with_the_file_nor_with_a_line(engine, files):
    def peak(lines):
        files.output.unlink(missing_ok=True)
        files.write(lines)
        tracemalloc.start()
        try:
            files.run()
            files.run()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, many = (peak(request(f"{index:0100}") for index in range(n)) for n in (100, 5000))
    assert many < few + 100_000
    assert peak([b"x" * 16 * MAX_BYTES_WITH_IMAGES]) < 8 * MAX_BYTES_WITH_IMAGES
