"""The cache under real faults. The entries are made up, so nothing here compiles."""

import errno
import fcntl
import itertools
import json
import shutil
import signal
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from compiled_lora import ConfigError
from compiled_lora.cli import main
from compiled_lora.compiler import artifacts, cache
from compiled_lora.compiler.cache import Cache, default_root, key_of
from compiled_lora.compiler.ingredients import digest
from compiled_lora.compiler.lock import locking
from compiled_lora.compiler.program import Call
from tests.compiler.fetching import FILES, INGREDIENTS
from tests.damaged_json import DEEP, damaged
from tests.processes import finish, run_python, spawn

KEY = key_of(INGREDIENTS)
FETCH = ("-m", "tests.compiler.fetching")


def builds(root, ingredients=INGREDIENTS, load=dict):
    """Fetch the entry. Returns how many times it had to be built."""
    calls = []
    assert Cache(root).fetch(ingredients, lambda: calls.append(1) or FILES, load) == FILES
    return len(calls)


def contents(root):
    return {path.name for path in (root / "v1").iterdir()} - {f"{KEY}.lock"}


@pytest.fixture
def root(tmp_path):
    assert builds(tmp_path / "cache") == 1
    return tmp_path / "cache"


def test_a_moved_cache_hits(root):
    assert builds(root) == 0
    assert builds(root.rename(root.with_name("elsewhere"))) == 0


def test_eight_processes_build_once_between_them(tmp_path):
    processes = [spawn(*FETCH, tmp_path / "cache", "slow") for _ in range(8)]
    assert "".join(map(finish, processes)) == "built\n"
    assert contents(tmp_path / "cache") == {KEY}


@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_file_operation_leaves_nothing_to_trip_on(tmp_path, caplog, replacing):
    for operation in itertools.count(1):
        root = tmp_path / str(operation)
        if replacing:
            builds(root)
            (root / "v1" / KEY / "plan.json").write_text("damaged")
        process = spawn(*FETCH, root, operation)
        process.communicate()
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL
        caplog.clear()
        assert builds(root) <= 1
        assert replacing or "damaged" not in caplog.text
        assert builds(root) == 0
        Cache(root).remove_partial()
        assert contents(root) == {KEY}
    assert operation > 15


def test_a_full_disk_is_reported_and_leaves_nothing(tmp_path):
    assert "cannot be written" in run_python(*FETCH, tmp_path, "full")
    assert contents(tmp_path) == set()
    assert builds(tmp_path) == 1


def test_a_read_only_cache_hits_and_a_miss_carries_on():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to others
        full, empty = Path(folder, "full"), Path(folder, "empty")
        builds(full)
        empty.mkdir()
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o555)
        assert run_python(*FETCH, full, "unprivileged") == ""
        output = run_python(*FETCH, empty, "unprivileged")
        assert "built" in output
        assert "cannot be written" in output
        assert not any(empty.iterdir())


def drop_a_file_from_the_manifest(entry):
    manifest = json.loads((entry / "manifest.json").read_text())
    del manifest["files"]["plan.json"]
    (entry / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "pieces/body0").write_bytes(FILES["pieces/body0"][::-1]),
        lambda entry: (entry / "pieces/body0").write_bytes(b""),
        lambda entry: shutil.rmtree(entry / "pieces"),
        lambda entry: (entry / "manifest.json").unlink(),
        lambda entry: (entry / "manifest.json").write_text('{"format"'),
        lambda entry: (entry / "manifest.json").write_text("[]"),
        lambda entry: (entry / "manifest.json").write_text(DEEP),
        drop_a_file_from_the_manifest,
    ],
)
def test_a_damaged_entry_is_reported_rebuilt_and_replaced(root, caplog, damage):
    damage(root / "v1" / KEY)
    assert builds(root) == 1
    assert f"entry {KEY} is damaged" in caplog.text
    assert builds(root) == 0
    assert contents(root) == {KEY}


@pytest.fixture
def no_syncs(monkeypatch):
    """Hundreds of rebuilds would wait for the disk."""
    monkeypatch.setattr(cache, "_sync", lambda _: None)


def with_right_checksum(data):
    """A manifest whose checksum does not give its list of files away, if it still has one."""
    try:
        manifest = json.loads(data)
        return json.dumps(manifest | {"checksum": key_of(manifest["files"])}).encode()
    except (ValueError, KeyError, TypeError, RecursionError):
        return data


@pytest.mark.usefixtures("no_syncs")
@pytest.mark.parametrize("disguise", [bytes, with_right_checksum])
def test_any_manifest_is_listed_and_gives_the_right_files(root, disguise):
    path = root / "v1" / KEY / "manifest.json"
    for data in damaged(json.loads(path.read_text())):
        path.write_bytes(disguise(data))
        assert [entry.key for entry in Cache(root).entries()] == [KEY]
        assert Cache(root).explain({"dtype": "other"})
        assert builds(root, load=lambda files: {name: files[name] for name in FILES}) <= 1
    assert contents(root) == {KEY}


def test_ingredients_that_are_not_text_are_damage(root, capsys):
    path = root / "v1" / KEY / "manifest.json"
    odd = {"dtype": 32}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ingredients": odd}))
    path.parent.rename(root / "v1" / key_of(odd))
    for action in ("list", "prune"):
        main(["cache", action, "--cache-dir", str(root)])
    assert "removed 1 entry (" in capsys.readouterr().out


@pytest.mark.usefixtures("no_syncs")
def test_any_damage_to_the_plan_is_rebuilt(tmp_path):
    calls = [Call("attention", ["q", 0.5, None], ["out"], ["q"])]
    files = artifacts.save({"body": calls}, {}, {}, {"fuse_expand": 3})

    def fetch():
        return Cache(tmp_path).fetch(INGREDIENTS, files.copy, lambda f: artifacts.load(f, {}))

    expected = fetch()
    for data in damaged(json.loads(files["plan.json"])):
        (tmp_path / "v1" / KEY / "plan.json").write_bytes(data)
        assert fetch() == expected


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_used_without_waiting(tmp_path, monkeypatch, caplog, code):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(code, "no locks")))
    (tmp_path / "v1").mkdir(mode=0o700)
    (tmp_path / "v1" / f"{KEY}.lock").touch()  # as a killed process leaves it
    assert [builds(tmp_path), builds(tmp_path)] == [1, 0]
    assert "its file system has no locks" in caplog.text
    assert Cache(tmp_path).remove(KEY)
    assert contents(tmp_path) == set()


def test_a_holder_that_is_stuck_is_waited_for_only_so_long(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_SECONDS", 0.2)
    (tmp_path / "v1").mkdir(mode=0o700)
    (tmp_path / "v1" / f"{KEY}.partial-theirs").mkdir()
    with locking(tmp_path / "v1" / f"{KEY}.lock", 0):
        assert [builds(tmp_path), builds(tmp_path)] == [1, 0]
        assert not Cache(tmp_path).remove(KEY)
    assert "another process still holds its lock" in caplog.text
    assert contents(tmp_path) == {KEY, f"{KEY}.partial-theirs"}


def test_a_miss_names_what_differs_from_the_nearest_entry(root, caplog):
    builds(root, {"dtype": "float16", "torch": "2"})
    with caplog.at_level("INFO"):
        assert builds(root, INGREDIENTS | {"torch": "3"}) == 1
    assert "against the nearest entry, torch is 3 here and 1 there\n" in caplog.text


def test_a_miss_is_explained_in_words_and_briefly(tmp_path):
    old, new = digest([b"old"]), digest([b"new"])
    builds(tmp_path, {"source": old, "tower": f"Siglip {old}", "device": f"CPU {old}"})
    changed = {"source": new, "tower": "none", "device": f"CPU {new}"}
    explanation = Cache(tmp_path).explain(changed | {f"field {n}": "1" for n in range(7)})
    assert explanation.startswith(
        "against the nearest entry, source changed; tower is none here and Siglip there; "
        "device changed; field 0 is 1 here and unset there; "
    )
    assert explanation.endswith("; field 4 is 1 here and unset there; and 2 more")


def test_another_formats_entries_are_left_alone(root):
    other = shutil.copytree(root / "v1", root / "v2")
    assert Cache(root).remove(KEY)
    assert Cache(root).entries() == []
    assert (other / KEY / "plan.json").read_bytes() == FILES["plan.json"]


def test_it_is_private_to_the_user(root):
    for path in (root, *root.rglob("*")):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path


@pytest.mark.parametrize("part", ["", "v1", f"v1/{KEY}", f"v1/{KEY}/pieces/body0"])
def test_one_that_anyone_can_write_is_refused(root, part):
    (root / part).chmod(0o777)
    with pytest.raises(ConfigError, match="executable code, and any user can write"):
        builds(root)


def test_its_default_place(monkeypatch):
    monkeypatch.setenv("COMPILED_LORA_CACHE_DIR", "/chosen")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert default_root() == Path("/chosen")
    monkeypatch.delenv("COMPILED_LORA_CACHE_DIR")
    assert default_root() == Path("/caches/compiled_lora")
