"""The disk tier, against a dictionary."""

import functools
import os
import random
from unittest.mock import Mock

import pytest

from compiled_lora.adapters.store.spill_file import SpillFile


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The file, which has a name here."""
    path = tmp_path / "spilled"
    monkeypatch.setattr("tempfile.TemporaryFile", functools.partial(path.open, "w+b"))
    return path


@pytest.fixture
def disk(path):
    disk = SpillFile(1000)
    yield disk
    disk.close()


def contents(disk, key, size):
    data = memoryview(bytearray(size))
    return bytes(data) if disk.read_into(key, data) else None


@pytest.mark.parametrize("most_at_once", [10**6, 7])
def test_what_it_holds_is_what_was_written(disk, path, monkeypatch, most_at_once):
    def shortened(call):
        return lambda file, data, offset: call(file, [data[0][:most_at_once]], offset)

    for name in ("preadv", "pwritev"):
        monkeypatch.setattr(os, name, shortened(getattr(os, name)))
    rng, held = random.Random(0), {}
    for key in range(600):
        data = rng.randbytes(rng.randint(1, 300))
        disk.write(key, memoryview(data))
        while sum(map(len, held.values())) + len(data) > 1000:
            del held[next(iter(held))]
        held[key] = data
        chosen = rng.choice(list(held))
        data = held.pop(chosen)
        if rng.random() < 0.3:
            disk.drop(chosen)
        else:
            held[chosen] = contents(disk, chosen, len(data))
            assert held[chosen] == data
        assert disk.used == sum(map(len, held.values()))
        assert path.stat().st_size <= 1000
    for key in held:
        disk.drop(key)
    assert path.stat().st_size == 0


def test_a_file_that_was_cut_short_gives_nothing(disk, path):
    for key in "ab":
        disk.write(key, memoryview(b"x" * 100))
    os.truncate(path, 150)
    assert contents(disk, "b", 100) is None
    assert disk.used == 0


def test_a_full_disk_loses_only_the_new_adapter(disk, monkeypatch):
    disk.write("old", memoryview(b"old"))
    monkeypatch.setattr(os, "pwritev", Mock(side_effect=OSError("no space left")))
    disk.write("new", memoryview(b"new"))
    assert "new" not in disk
    assert contents(disk, "old", 3) == b"old"
