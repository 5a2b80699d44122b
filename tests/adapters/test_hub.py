"""Adapters on the Hub, through its real client and a small Hub on this machine."""

import errno
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file

from compiled_lora import LLM, AdapterError, ConfigError
from compiled_lora.adapters.failures import NoSuchAdapterError, SourceUnavailableError
from compiled_lora.adapters.hub import HubLocation
from tests.models import WEIGHTS, save_in_shards


def sha(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Serves the repository org/repo, whose revisions are folders."""

    def do_GET(self):
        hub = self.server.hub
        parts = [unquote(part) for part in urlsplit(self.path).path.strip("/").split("/")]
        is_api = parts[0] == "api"
        owner, repo, verb, revision, *path = [*parts[2 * is_api :], "revision", "main"]
        name = next((n for n in hub.revisions if revision in (n, sha(n))), None)
        if hub.failure and (hub.fails_api or not is_api):
            return self.answer(*hub.failure)
        if (owner, repo) != ("org", "repo"):
            return self.answer(401, "RepoNotFound")
        if name is None:
            return self.answer(404, "RevisionNotFound")
        root = hub.revisions[name]
        held = {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}
        if verb == "revision":
            siblings = [{"rfilename": file} for file in held]
            body = {"id": "org/repo", "sha": sha(name), "siblings": siblings}
        elif verb == "tree":
            body = [
                {"type": "file", "path": file, "size": len(data), "oid": sha(name + file)}
                for file, data in held.items()
            ]
        else:
            file = "/".join(path[:-2])
            hub.fetched.add(file)
            headers = {"X-Repo-Commit": sha(name), "ETag": f'"{sha(name + file)}"'}
            return self.answer(200, body=held[file], headers=headers)
        return self.answer(200, body=json.dumps(body).encode())

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, code="", body=b"{}", headers=()):
        self.send_response(status)
        for name, value in dict(headers, **{"X-Error-Code": code}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(adapter_copy, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(
        revisions={"main": adapter_copy}, fetched=set(), failure=None, fails_api=True, server=server
    )
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server.hub
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("repo", ("repo", None, "")),
        ("org/repo/", ("org/repo", None, "")),
        ("org/repo/a/b", ("org/repo", None, "a/b")),
        ("org/repo@v1.0", ("org/repo", "v1.0", "")),
        ("org/repo@v1/a/b", ("org/repo", "v1", "a/b")),
        ("org/repo/a@new/branch", ("org/repo", "new/branch", "a")),
        ("org/repo@new%2Fbranch", ("org/repo", "new/branch", "")),
        ("org/repo@refs/pr/3/a", ("org/repo", "refs/pr/3", "a")),
        *((path, None) for path in ("/org/repo", "./repo", "org/repo/../x", "org/repo@..%2Fx")),
        ("org/repo@", None),
    ],
)
def test_spellings(text, expected):
    assert HubLocation.parse(text) == expected


def test_a_subfolder_and_a_revision(llama, read, hub, tmp_path):
    main, other, *_ = (lora.lora_path for lora in llama.loras)
    shutil.copytree(other, hub.revisions["main"] / "runs [1]" / "last")
    hub.revisions["v2"] = shutil.copytree(other, tmp_path / "v2")
    shutil.copytree(main, tmp_path / "v2" / "sub")
    for path, folder in {
        "org/repo/runs [1]/last": other,
        "org/repo": main,
        "org/repo@v2": other,
        "org/repo/sub@v2": main,
        f"org/repo@{sha('v2')}/sub": main,
    }.items():
        assert read(path).content_hash == read(folder).content_hash
    with pytest.raises(AdapterError, match=r"has no 'sub/adapter_config\.json'"):
        read("org/repo/sub")


@pytest.mark.parametrize("form", ["both", "bin", "safetensors shards", "bin shards"])
def test_only_what_is_read_is_fetched(read, hub, adapter_copy, monkeypatch, form):
    expected = read(adapter_copy).content_hash
    tensors = {key: t.clone() for key, t in load_file(adapter_copy / WEIGHTS).items()}
    (adapter_copy / "README.md").unlink()
    if form == "bin":
        (adapter_copy / WEIGHTS).unlink()
        torch.save(tensors, adapter_copy / "adapter_model.bin")
    elif form != "both":
        save_in_shards(adapter_copy, form.split()[0])
    others = {"additional_chat_templates/tools.jinja", "tokenizer.model", "processor_config.json"}
    wanted = {path.name for path in adapter_copy.iterdir()} | others
    if "bin" not in form:
        torch.save(tensors, adapter_copy / "adapter_model.bin")
    for name in (*others, "optimizer.pt", f"step-1/{WEIGHTS}", "step-1/tokenizer.model"):
        (adapter_copy / name).parent.mkdir(exist_ok=True)
        (adapter_copy / name).write_text("x")
    assert read("org/repo").content_hash == expected
    assert hub.fetched == wanted
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read("org/repo").content_hash == expected


def test_a_cache_without_the_slow_vocabulary_serves_offline(read, hub, adapter_copy, monkeypatch):
    for name in ("tokenizer.json", "tokenizer.model", "vocab.json"):
        (adapter_copy / name).write_text("{}")
    snapshot_download("org/repo", allow_patterns=["adapter_*", "tokenizer.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read("org/repo").content_hash == read(adapter_copy).content_hash


@pytest.mark.parametrize(
    ("failure", "fails_api", "message"),
    [
        ((429,), True, r"rate limit is reached \(HTTP 429\)"),
        ((503,), True, r"unavailable \(HTTP 503\)"),
        ((403,), True, r"denies access \(HTTP 403\)"),
        ((401, "GatedRepo"), True, "is gated"),
        ((401, "GatedRepo"), False, "is gated"),
        ((404, "RevisionNotFound"), True, "no such revision"),
    ],
)
def test_a_refusal_is_named(read, hub, failure, fails_api, message):
    hub.failure, hub.fails_api = failure, fails_api
    with pytest.raises(AdapterError, match=message) as refusal:
        read("org/repo")
    assert "no folder" not in str(refusal.value)
    assert isinstance(refusal.value.__cause__, SourceUnavailableError) == (failure[0] in (429, 503))


def test_a_hub_that_has_no_such_name_or_is_out_of_reach(read, hub, monkeypatch):
    with pytest.raises(AdapterError, match=r"no folder org/other, and the Hub gave no.*private"):
        read("org/other")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(AdapterError, match="HF_HUB_OFFLINE is set"):
            read("org/repo")
    hub.server.shutdown()
    hub.server.server_close()
    with pytest.raises(AdapterError, match="no folder org/repo, and the Hub cannot be") as refusal:
        read("org/repo")
    assert isinstance(refusal.value.__cause__, NoSuchAdapterError)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), "No space left"),
        (TimeoutError(), "the Hub cannot be"),
    ],
)
def test_a_download_that_breaks_off_is_no_missing_folder(read, hub, monkeypatch, error, message):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(AdapterError, match=f"cannot be downloaded: {message}"):
        read("org/repo")


def test_a_models_refusal_is_named_too(hub):
    hub.failure = (401, "GatedRepo")
    with pytest.raises(ConfigError, match="the repository is gated"):
        LLM("org/repo", device="cpu")
