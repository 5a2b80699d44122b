"""Adapters under --lora-root: their names, their bounds, and changes to their folders."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from compiled_lora.server.adapter_names import RECHECK_SECONDS
from compiled_lora.server.roots import folder, open_root
from compiled_lora.server.roots.base import SETTLE_SECONDS
from tests.models import WEIGHTS, edit_config
from tests.server.conftest import serving, wait_for

FOLDERS = ["one", "spelt", "replaced", "deleted", "halved", "cut", "linked", "team/secret", "bad"]


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("outside") / "root"
    for name in FOLDERS:
        shutil.copytree(tiny().loras[0].lora_path, root / name)
    shutil.copytree(tiny().loras[1].lora_path, root / "two")
    (root / "bad" / WEIGHTS).write_bytes(b"")
    (root / "latest").symlink_to("one")
    (root.parent / "present").mkdir()
    return root


@pytest.fixture(scope="module")
def server(text_model, root):
    with serving(text_model, "--lora-root", root, "--allow-runtime-lora-updating") as server:
        yield server
    assert "Traceback" not in "".join(server.log)


def ask(server, model):
    return server.post("completions", model=model, prompt="hi", temperature=0, logprobs=0)


def scores(server, model):
    """What tells one adapter's weights from another's, or else the status of the refusal."""
    answer = ask(server, model)
    if answer.is_error:
        return answer.status_code
    return pytest.approx(answer.json()["choices"][0]["logprobs"]["token_logprobs"], abs=1e-4)


def listed(server):
    return {card.id: card.root for card in server.client.models.list().data[1:]}


def count_loaded(server):
    return server.metrics()["lora_adapters"]


def test_every_adapter_is_listed_without_being_read(server):
    loaded = count_loaded(server)
    assert listed(server).items() >= {(name, name) for name in ("one", "team/secret", "latest")}
    assert "team" not in listed(server)
    assert count_loaded(server) == loaded


def test_new_requests_follow_the_folder(server, root):
    one, two = scores(server, "one"), scores(server, "two").expected
    names = ["replaced", "latest", "deleted", "cut", "linked"]
    assert [scores(server, name).expected for name in names] == [one] * 5 != [two] * 5
    assert server.post("load_lora_adapter", lora_name="kept", lora_path="deleted").is_success
    loaded = count_loaded(server)

    shutil.copytree(root / "two", root / "replaced", dirs_exist_ok=True)
    (root / "latest").unlink()
    (root / "latest").symlink_to("two")
    shutil.rmtree(root / "deleted")
    (root / "cut" / WEIGHTS).write_bytes((root / "two" / WEIGHTS).read_bytes()[:-1])
    (root / "linked" / "additional_chat_templates").mkdir()
    (root / "linked" / "additional_chat_templates" / "default.jinja").symlink_to(__file__)
    time.sleep(RECHECK_SECONDS)

    wait_for(lambda: "deleted" not in listed(server))
    assert [scores(server, name) for name in names] == [two, two, 404, 400, 404]
    assert scores(server, "kept").expected == one
    assert count_loaded(server) == loaded - 3
    events = ["read the adapter 'deleted'", "re-read the adapter 'replaced'"]
    events += [f"dropped the adapter '{name}'" for name in ("deleted", "cut", "linked")]
    wait_for(lambda: ["".join(server.log).count(event) for event in events] == [1] * 5)


def test_a_new_config_is_not_served_with_the_old_weights(server, root):
    old = scores(server, "halved")
    time.sleep(RECHECK_SECONDS)
    edit_config(root / "halved", lora_alpha=64)
    with ThreadPoolExecutor() as client:
        during = client.submit(scores, server, "halved")
        time.sleep(SETTLE_SECONDS / 3)
        shutil.copytree(root / "two", root / "halved", dirs_exist_ok=True)
    assert during.result().expected == old
    time.sleep(RECHECK_SECONDS)
    assert scores(server, "halved").expected == scores(server, "two")


def test_each_spelling_of_a_folder_is_one_adapter(server, root):
    before, loaded = listed(server), count_loaded(server)
    for name in ("spelt/", "./spelt", "spelt/../spelt", "nowhere/../spelt", "spelt//.", "spelt"):
        assert ask(server, name).json()["model"] == name
    assert (listed(server), count_loaded(server)) == (before, loaded + 1)
    assert server.post("unload_lora_adapter", lora_name="./spelt/").is_success
    assert server.post("load_lora_adapter", lora_name="x", lora_path=str(root / "one")).is_success
    assert listed(server) == before | {"x": "one"}


def test_errors_tell_nothing_of_what_is_elsewhere(server, root):
    def errors(path):
        answers = [
            ask(server, path),
            server.post("load_lora_adapter", lora_name="y", lora_path=path),
        ]
        return [(answer.status_code, answer.text.replace(path, "PATH")) for answer in answers]

    missing = errors("missing")
    assert [status for status, _ in missing] == [404, 404]
    for path in ("../present/../root/one", "../absent/../root/one", "../present", "team", "."):
        assert errors(path) == missing
    for status, text in errors("bad"):
        assert (status, f"PATH/{WEIGHTS}" in text, str(root.parent) in text) == (400, True, False)


@pytest.mark.parametrize("name", ["templates/rag.jinja", "tokenizer.model", "shard.bin"])
def test_what_is_read_may_lie_anywhere_inside_the_root(adapter_copy, tmp_path_factory, name):
    root, shared = open_root(str(adapter_copy.parent)), adapter_copy.parent / "shared"
    shared.mkdir()
    (adapter_copy / "templates").symlink_to(shared)
    (adapter_copy / "additional_chat_templates").symlink_to("templates")
    (adapter_copy / WEIGHTS).rename(shared / WEIGHTS)
    (adapter_copy / f"{WEIGHTS}.index.json").write_text('{"weight_map": {"a": "shard.bin"}}')
    present = tmp_path_factory.mktemp("outside") / "present"
    present.touch()
    for target, is_served in ((shared / WEIGHTS, True), (present, False), ("/absent", False)):
        (adapter_copy / name).symlink_to(target)
        assert (root.snapshot("adapter") is not None) == is_served
        (adapter_copy / name).unlink()


def test_a_model_config_outside_the_root_counts_only_if_it_would_be_read(adapter_copy):
    root = open_root(str(adapter_copy.parent))
    (adapter_copy / "config.json").symlink_to(__file__)
    assert root.snapshot("adapter") is not None
    edit_config(adapter_copy, task_type="SEQ_CLS")
    assert root.snapshot("adapter") is None


def test_a_trainers_logs_and_checkpoints_are_no_change(adapter_copy):
    root = open_root(str(adapter_copy.parent))
    before = root.snapshot("adapter")
    shutil.copytree(adapter_copy, adapter_copy / "checkpoint-5")
    for name in ("trainer_state.json", "training_args.bin", "checkpoint-5/chat_template.jinja"):
        (adapter_copy / name).write_text("more")
    (adapter_copy / "debug.log").symlink_to(__file__)
    assert root.snapshot("adapter") == before is not None
    (adapter_copy / "chat_template.jinja").touch()
    assert root.snapshot("adapter") != before


def configs(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "adapter_config.json").touch()


def test_a_listing_follows_no_link_out_or_round(tmp_path):
    configs(tmp_path, "outside", "root/a", "root/a/checkpoint-5", "root/line\nbreak", "root/b")
    root = tmp_path / "root"
    links = {"in": "a", "out": "../outside", "above": "..", "round": ".", "loop": "loop"}
    links["b/adapter_config.json"] = tmp_path / "outside/adapter_config.json"
    for link, target in links.items():
        (root / link).unlink(missing_ok=True)
        (root / link).symlink_to(target)
    assert open_root(f"file://{root}").names() == ["a", "a/checkpoint-5", "in"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_LISTED", 2), ("MAX_WALKED", 6)])
def test_a_listing_stops_at_its_limits_with_the_nearest(
    tmp_path, monkeypatch, caplog, limit, value
):
    configs(tmp_path, "a", "b", "runs/deep")
    monkeypatch.setattr(folder, limit, value)
    assert open_root(str(tmp_path)).names() == ["a", "b"]
    assert "too large to list whole" in caplog.text


def test_only_the_root_is_hidden(tmp_path):
    text = f"{tmp_path}/a{tmp_path}/b is not in {tmp_path}, nor in {tmp_path}-1"
    hidden = open_root(str(tmp_path)).hide(text)
    assert hidden == f"a{tmp_path}/b is not in ., nor in {tmp_path}-1"


def test_a_deleted_folder_gives_up_its_name_and_its_memory(server, root):
    loaded = count_loaded(server)
    for name in ("rotated", "forgotten"):
        shutil.copytree(root / "one", root / name)
        assert ask(server, name).is_success
        shutil.rmtree(root / name)
    assert server.post("load_lora_adapter", lora_name="rotated", lora_path="two").is_success
    wait_for(lambda: "forgotten" not in listed(server))
    assert count_loaded(server) == loaded + 1


def test_an_echo_that_cannot_be_decoded(server, root):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, " ": 2}, "a"))
    backend.decoder = tokenizers.decoders.Strip(" ", 1, 1)  # which panics on a lone space
    backend.save(str(shutil.copytree(root / "one", root / "panics") / "tokenizer.json"))
    answer = server.post("completions", model="panics", prompt=[2, 1], echo=True)
    assert (answer.status_code, "cannot decode the ids" in answer.text) == (400, True)
    held = count_loaded(server)
    assert server.post("unload_lora_adapter", lora_name="panics").is_success
    server.wait_until(num_requests_running=0, lora_adapters=held - 1)
