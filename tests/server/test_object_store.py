"""A server's adapters on a local S3: by their URLs, and under a --lora-root there."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from compiled_lora import ConfigError, SamplingParams
from compiled_lora.adapters import object_store
from compiled_lora.server import adapter_names
from compiled_lora.server.adapter_names import AdapterNames
from compiled_lora.server.config import ServingConfig
from compiled_lora.server.messages import ApiError
from compiled_lora.server.roots import open_root, remote
from tests.models import WEIGHTS
from tests.s3 import SECRET, local_s3
from tests.server.conftest import serving, wait_for
from tests.server.test_adapter_root import ask, listed, scores


@pytest.fixture(scope="module")
def s3(tiny):
    with local_s3() as s3:
        for prefix, index in (("hidden/one", 0), ("hidden/team/two", 1), ("hidden-not/one", 0)):
            s3.upload(tiny().loras[index].lora_path, prefix)
        s3.upload(tiny().loras[0].lora_path, "hidden/bad")
        s3.put(f"hidden/bad/{WEIGHTS}", b"")
        s3.put("hidden/../hidden-not/one/adapter_config.json", b"{}")
        yield s3


@pytest.fixture
def expected(offline, llama):
    params = SamplingParams(temperature=0, logprobs=0)
    outputs = offline.generate(["hi"] * 2, params, lora_request=llama.loras[:2])
    answers = [output.outputs[0] for output in outputs]
    return [[at[i].logprob for i, at in zip(a.token_ids, a.logprobs, strict=True)] for a in answers]


def test_urls_at_start_up_and_in_the_load_route(s3, text_model, expected):
    one, two = f"{s3.url}/hidden/one", f"{s3.url}/hidden/team/two"
    flags = ["--lora-modules", f"a={one}", "--allow-runtime-lora-updating"]
    with serving(text_model, *flags) as server:

        def load(path):
            return server.post("load_lora_adapter", lora_name="b", lora_path=path)

        refusals = [load(f"{one}-2"), load("memory://a"), load(f"s3://me:{SECRET}@bucket/a")]
        for status, code in ((403, "AccessDenied"), (500, "InternalError")):
            with s3.failing(status, code):
                refusals.append(load(two))
        assert [each.status_code for each in refusals] == [404, 400, 400, 403, 503]
        assert load(two).is_success
        with s3.failing(500, "InternalError"):
            assert [scores(server, name) for name in "ab"] == expected
            assert listed(server) == {"a": one, "b": two}
    said = "".join([*server.log, *(each.text for each in refusals)])
    assert [word for word in (SECRET, "Traceback") if word in said] == []


def test_a_root_serves_lists_and_hides(s3, text_model, expected):
    flags = ["--lora-root", f"{s3.url}/hidden/", "--allow-runtime-lora-updating"]
    with serving(text_model, *flags) as server:

        def load(path):
            return server.post("load_lora_adapter", lora_name="x", lora_path=path)

        s3.downloads.clear()
        assert listed(server) == {name: name for name in ("bad", "one", "team/two")}
        assert not s3.downloads
        assert [scores(server, name) for name in ("./one", "team/two")] == expected

        outside = ["../hidden-not/one", f"{s3.url}/hidden-not/one", "/one", "one?versionId=1"]
        outside.append(f"{s3.url}/hidden/../hidden-not/one")
        for path in (*outside, "team", "missing"):
            assert (ask(server, path).status_code, load(path).status_code) == (404, 404)
        refusals = [ask(server, "bad"), load("bad")]
        assert f"bad/{WEIGHTS} is empty" in refusals[0].text
        with s3.failing(500, "InternalError"):
            refusals += [ask(server, "new"), load("one")]
        assert [each.status_code for each in refusals] == [400, 400, 503, 503]
        assert [each.text for each in refusals if s3.bucket in each.text] == []
        assert load(f"{s3.url}/hidden/one").is_success
        assert listed(server)["x"] == "one"
    assert "Traceback" not in "".join(server.log)


@pytest.fixture
def root(s3, llama, eager, request, monkeypatch, caplog):
    """Adapters a and b under a root of this test's own, which is looked at for every request."""
    monkeypatch.setattr(adapter_names, "REMOTE_RECHECK_SECONDS", 0)
    monkeypatch.setattr("compiled_lora.server.roots.base.SETTLE_SECONDS", 0)
    monkeypatch.setattr(remote, "LISTING_SECONDS", 0)
    monkeypatch.setattr(remote, "RECHECK_PATIENCE_SECONDS", 20)
    caplog.set_level(logging.INFO, "compiled_lora")
    prefix, engine = f"root-{time.time_ns()}", eager().llm_engine

    def upload(name, index):
        s3.upload(llama.loras[index].lora_path, f"{prefix}/{name}")

    def weights(name):
        """What tells the weights that a request gets, or else the status of its refusal."""
        try:
            with names.holding(name, "model") as lora:
                return engine.core.adapters.find(lora.lora_int_id).content_hash
        except ApiError as error:
            return error.status

    upload("a", 0)
    upload("b", 1)
    names = AdapterNames(ServingConfig("m", {}, ["base"], {}, f"{s3.url}/{prefix}"), engine)
    return SimpleNamespace(
        prefix=prefix, names=names, upload=upload, weights=weights, loaded=engine.list_loras
    )


def test_requests_follow_the_store(s3, root, caplog):
    a, b = root.weights("a"), root.weights("b")
    s3.put(f"{root.prefix}/a/trainer_state.json", b"{}")
    s3.downloads.clear()
    assert (root.weights("a"), s3.downloads) == (a, [])
    root.upload("a", 1)
    assert root.weights("a") == b != a
    s3.put(f"{root.prefix}/a/{WEIGHTS}", b"cut")
    assert root.weights("a") == 400
    root.upload("a", 0)
    assert root.weights("a") == a
    s3.delete(f"{root.prefix}/")
    assert root.weights("a") == 404
    assert (root.names.paths(), root.loaded()) == ({}, set())
    events = [message.split()[0] for message in caplog.messages if "adapter 'a'" in message]
    assert events == ["read", "re-read", "dropped", "read", "dropped"]


@pytest.mark.parametrize(
    ("status", "code", "refusal"), [(500, "InternalError", 503), (403, "ExpiredToken", 403)]
)
def test_an_outage_unloads_nothing(s3, root, caplog, status, code, refusal):
    a, paths = root.weights("a"), root.names.paths()
    root.upload("a", 1)
    for about in ("", WEIGHTS):
        with s3.failing(status, code, about):
            assert [root.weights(name) for name in "aab"] == [a, a, refusal]
            assert root.names.paths() == paths == {"a": "a", "b": "b"}
    assert caplog.text.count("keeps its weights") == 1
    assert root.weights("a") == root.weights("b") != a


def test_a_listing_that_hides_an_outage_unloads_nothing(s3, root, monkeypatch):
    root.weights("a")
    monkeypatch.setattr(object_store, "list_tree", lambda _: [])
    with s3.failing(500, "InternalError"):
        assert root.names.paths() == {"a": "a"}


def test_a_store_that_hangs_holds_up_no_adapter_that_serves(s3, root, monkeypatch):
    a, paths = root.weights("a"), root.names.paths()
    monkeypatch.setattr(remote, "RECHECK_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(remote, "LISTING_PATIENCE_SECONDS", 0.5)
    root.upload("a", 1)
    with ThreadPoolExecutor() as client, s3.hanging() as waiting:
        first_read, began = client.submit(root.weights, "b"), time.monotonic()
        for _ in range(20):
            assert (root.weights("a"), root.names.paths()) == (a, paths)
        assert time.monotonic() - began < 5
        wait_for(lambda: len(waiting) == 3)  # b's, a's and the listing's
    wait_for(lambda: root.weights("a") == first_read.result() != a)


def test_requests_that_queue_behind_a_hung_read_share_its_failure(s3, root, monkeypatch):
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as lane, s3.hanging() as waiting:
        patch.setattr(object_store, "ANSWER_SECONDS", 1.1)
        assert list(lane.map(root.weights, "aaaaaa")) == [503] * 6
        assert len(waiting) == 1
    wait_for(lambda: root.weights("a") != 503)


def test_polling_and_requests_reuse_what_the_store_has_said(s3, root, monkeypatch):
    monkeypatch.setattr(adapter_names, "REMOTE_RECHECK_SECONDS", 60)
    monkeypatch.setattr(remote, "LISTING_SECONDS", 60)
    monkeypatch.setattr(remote, "MAX_LISTED", 1)
    b, requests = root.weights("b"), []
    root.upload("c", 0)
    with s3.intercepting(requests.append):
        for _ in range(5):
            assert (root.weights("b"), list(root.names.paths())) == (b, ["b", "a"])
    assert len(requests) == 1


def test_the_right_to_list_and_read_the_root_alone_is_enough(s3, root):
    def policy(request):
        path, _, query = request.partition("?")
        is_listing = f"prefix={root.prefix}%2F" in query.replace("/", "%2F")
        if not (is_listing or f"/{root.prefix}/a/" in path):
            return 403, "AccessDenied"
        return None

    a = root.weights("a")
    root.names.unload("a")
    with s3.intercepting(policy):
        open_root(f"{s3.url}/{root.prefix}").check()
        assert [root.weights("a"), root.weights("missing")] == [a, 404]
        assert root.names.paths() == {"a": "a", "b": "b"}


def test_a_root_is_checked_at_start_up(s3, caplog):
    open_root(f"{s3.url}/empty").check()
    assert "nothing under --lora-root" in caplog.text
    with pytest.raises(ConfigError, match="no bucket s3://no-bucket"):
        open_root("s3://no-bucket/adapters").check()
    with s3.failing(403, "AccessDenied"), pytest.raises(ConfigError, match="is denied"):
        open_root(f"{s3.url}/hidden").check()
    with pytest.raises(ConfigError, match="no password") as raised:
        open_root(f"s3://me:{SECRET}@bucket")
    assert SECRET not in str(raised.value)
