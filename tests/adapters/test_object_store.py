"""Adapters at fsspec URLs, on a local S3."""

import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from compiled_lora import LLM, AdapterError, LoRARequest, RequestError, SamplingParams
from compiled_lora.adapters import failures, object_store
from compiled_lora.adapters.peft import files
from compiled_lora.api.adapter_url import check_clients_url
from compiled_lora.cli import main
from tests.models import WEIGHTS, save_in_shards
from tests.s3 import local_s3
from tests.server.conftest import text_model, wait_for  # noqa: F401

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def s3():
    with local_s3() as s3:
        yield s3


@pytest.fixture(autouse=True)
def no_copy_is_left(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not list(folder.glob("compiled_lora-adapter-*"))


@pytest.fixture
def url(s3, llama, request):
    """Of the rank-8 adapter, in a folder of this test's own."""
    s3.downloads.clear()
    return s3.upload(llama.loras[0].lora_path, f"{request.node.originalname}-{time.time_ns()}")


def prefix_of(url):
    return url.rpartition("/")[2]


def refusal(read, url, kind):
    with pytest.raises(AdapterError) as raised:
        read(url)
    assert type(raised.value.__cause__) is kind
    return str(raised.value)


def answer(llm, lora):
    (output,) = llm.generate({"prompt_token_ids": [5, 6]}, GREEDY, lora_request=lora)
    return output.outputs[0]


def test_every_spelling_gives_the_folders_weights(read, llama, url, monkeypatch):
    monkeypatch.setattr(object_store, "_PIECE_BYTES", 50_000)
    folder = llama.loras[0].lora_path
    fsspec.filesystem("memory").put(str(folder), "/adapter", recursive=True)
    urls = [url, f"{url}/", f"{url}/{WEIGHTS}", f"file://{folder}", "memory://adapter"]
    assert {read(each).content_hash for each in urls} == {read(folder).content_hash}


def test_only_what_is_read_is_downloaded(s3, text_model, adapter_copy):  # noqa: F811
    shutil.copytree(adapter_copy, adapter_copy / "checkpoint-5")
    save_in_shards(adapter_copy)
    shutil.copy(text_model / "tokenizer.json", adapter_copy)
    (adapter_copy / "additional_chat_templates").mkdir()
    (adapter_copy / "additional_chat_templates/rag.jinja").write_text("a")
    (adapter_copy / "chat_template.jinja").write_text("abc")
    (adapter_copy / "README.md").unlink(missing_ok=True)
    needed = {str(p.relative_to(adapter_copy)) for p in adapter_copy.rglob("*") if p.is_file()}
    needed = {f"full/{name}" for name in needed if not name.startswith("checkpoint")}
    for name in ("optimizer.pt", "adapter_model.bin", "other.safetensors", "tokenizer.model"):
        (adapter_copy / name).write_text("unread")
    lora = LoRARequest("a", 1, s3.upload(adapter_copy, "full"))
    s3.downloads.clear()

    with LLM(text_model, compile=False, device="cpu") as llm:
        with (
            s3.failing(500, "InternalError", about="tokenizer.json"),
            pytest.raises(AdapterError, match=r"tokenizer\.json cannot be read"),
        ):
            llm.llm_engine.add_lora(lora)  # and is not served under the model's tokenizer
        (output,) = llm.chat([{"role": "user", "content": "hi"}], GREEDY, lora_request=lora)
    assert output.prompt == "abc"
    assert set(s3.downloads) == needed


def test_an_evicted_adapter_is_downloaded_again(s3, llama, eager, url):
    llm = eager(max_loras=1, max_lora_rank=48, max_cpu_loras=1, lora_disk_bytes=0)
    lora = LoRARequest("remote", 99, url)

    def after_eviction():
        answer(llm, llama.loras[1])
        s3.downloads.clear()
        return answer(llm, lora)

    expected = answer(llama.engine(), llama.loras[0]).cumulative_logprob
    assert answer(llm, lora).cumulative_logprob == pytest.approx(expected, abs=1e-4)
    with s3.failing(500, "InternalError"):
        assert "out of reach" in after_eviction().stop_reason
    s3.upload(llama.loras[0].lora_path, prefix_of(url))
    assert after_eviction().cumulative_logprob == pytest.approx(expected, abs=1e-4)
    assert f"{prefix_of(url)}/{WEIGHTS}" in s3.downloads
    s3.upload(llama.loras[2].lora_path, prefix_of(url))
    assert "its files have changed" in after_eviction().stop_reason


@pytest.mark.parametrize("change", ["config", "weights", "deleted"])
def test_files_of_two_versions_are_never_mixed(s3, read, llama, url, change):
    folder, prefix = llama.loras[0].lora_path, prefix_of(url)
    actions = {
        "config": lambda: s3.put(f"{prefix}/{files.CONFIG}", b"{}"),
        "weights": lambda: s3.put(f"{prefix}/{WEIGHTS}", (folder / WEIGHTS).read_bytes()[::-1]),
        "deleted": lambda: s3.delete(prefix),
    }
    with s3.intercepting(lambda request: actions[change]() if WEIGHTS in request else None):
        assert "changed while it was being read" in refusal(read, url, failures.ChangedError)


def test_what_is_not_there_is_named(s3, read, url):
    missing = failures.NoSuchAdapterError
    assert f"there is no folder {url}-2" in refusal(read, f"{url}-2", missing)
    assert "there is no folder s3://no-bucket/a" in refusal(read, "s3://no-bucket/a", missing)
    assert "there is no folder org/repo" in refusal(read, "file://org/repo", missing)
    s3.put("run/checkpoint-5/adapter_config.json", b"{}")
    assert "its folders include checkpoint-5" in refusal(read, f"{s3.url}/run", missing)


def test_damage_is_reported_at_the_url(s3, read, url):
    s3.put(f"{prefix_of(url)}/{WEIGHTS}", b"")
    assert f"- {url}/{WEIGHTS} is empty" in refusal(read, url, failures.UnreadableError)
    s3.delete(f"{prefix_of(url)}/{WEIGHTS}")
    assert f"- {url} has neither" in refusal(read, url, failures.UnreadableError)


def test_a_store_that_refuses_fails_or_hangs(s3, read, url, monkeypatch):
    with s3.failing(403, "AccessDenied"):
        assert "check the credentials" in refusal(read, url, failures.AccessDeniedError)
    with s3.failing(503, "ServiceUnavailable", about=WEIGHTS):
        assert "out of reach" in refusal(read, url, failures.SourceUnavailableError)
    monkeypatch.setattr(object_store, "ANSWER_SECONDS", 1)
    with s3.hanging(about=WEIGHTS):
        assert "did not answer in time" in refusal(read, url, failures.SourceUnavailableError)


def test_slow_downloads_hold_up_no_other(s3, read, llama, url):
    slow = s3.upload(llama.loras[0].lora_path, "slow")
    with ThreadPoolExecutor(12) as threads, s3.hanging(about="/slow/") as waiting:
        reads = [threads.submit(read, slow) for _ in range(12)]
        wait_for(lambda: len(waiting) == 12, 10)
        expected = read(url).content_hash
        assert not any(each.done() for each in reads)
    assert {each.result().content_hash for each in reads} == {expected}


@pytest.mark.parametrize("limit", ["memory", "disk", "config"])
def test_what_is_too_large_is_not_downloaded(s3, read, url, monkeypatch, limit):
    usage = shutil.disk_usage(".")._replace(free=10_000)
    owner, name, value, message = {
        "memory": (files, "available_memory", lambda: 10_000, "half of the free memory"),
        "disk": (shutil, "disk_usage", lambda _: usage, "half of the free space"),
        "config": (files, "MAX_CONFIG_BYTES", 10, "the limit is 10"),
    }[limit]
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(AdapterError, match=message):
        read(url)
    assert s3.downloads == ([] if limit == "config" else [f"{prefix_of(url)}/{files.CONFIG}"])


def test_a_missing_driver_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "install gcsfs" in refusal(read, "gs://bucket/a", failures.UnreadableError)
    assert "no protocol s4://" in refusal(read, "s4://bucket/a", failures.UnreadableError)


@pytest.mark.parametrize(
    "form",
    [
        "s3://key:{}@bucket/a",
        "s3://key:{}/more@bucket/a",
        "az://container/a?sig={}",
        "https://{}@host.invalid/a",
        "zip://a::s3://key:{}@bucket/a.zip",
        "simplecache::s3://bucket/{}",
        "s3://bucket/{}\n",
        "s3://bucket/..\\{}",
    ],
)
def test_a_url_that_is_refused_is_not_quoted(form):
    secret = "hunter2"
    with pytest.raises(RequestError, match="URL is refused") as raised:
        LoRARequest("a", 1, form.format(secret))
    assert secret not in "".join(traceback.format_exception(raised.value))


def test_a_client_may_name_a_bucket_but_no_host():
    for path in ("s3://bucket/a@b:c", "gs://my_bucket", "az://c/a", "file:///a", "org/repo@v2"):
        check_clients_url(path)
    hosts = ("sftp://host.invalid/a", "hdfs://host.invalid:8020/a", "abfs://c@host.invalid/a")
    for url in (*hosts, "memory://a", "s3:///a"):
        LoRARequest("the operator's", 1, url)
        with pytest.raises(RequestError, match="PROTOCOL://BUCKET/PATH"):
            check_clients_url(url)


def test_verify(llama, url, capsys):
    main(["verify", str(llama.model), url, "--no-compile", "--skip-tokenizer-init", "--device=cpu"])
    assert "OK: the adapter is applied" in capsys.readouterr().out
