"""An adapter's files as a user may leave them: changing, sharded, huge, or not files at all."""

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from compiled_lora import AdapterError
from compiled_lora.adapters import loader
from compiled_lora.adapters.peft import files, safetensors_format
from tests.models import WEIGHTS, edit_config, edit_tensors, save_in_shards


def before(monkeypatch, module, name, action):
    """Do something each time before a function runs."""
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: (action(), function(*arguments))[1])


def doubled(folder):
    """The bytes of the same file with other values."""
    other = shutil.copytree(folder, folder.with_name("doubled"))
    edit_tensors(other, lambda tensors: {key: 2 * tensor for key, tensor in tensors.items()})
    return (other / WEIGHTS).read_bytes()


def overwrite(path, data, mode="r+b"):
    with path.open(mode) as file:
        file.write(data)


def test_tensors_are_the_librarys(tmp_path):
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool]
    shapes = [(), (0, 3), (3,), (2, 1, 5)]
    saved = {f"{d} {s}": (torch.randn(s) * 9).to(d) for d in dtypes for s in shapes}
    safetensors.torch.save_file(saved, tmp_path / WEIGHTS, metadata={"format": "pt"})
    torch.testing.assert_close(files.read_tensors(tmp_path), saved, rtol=0, atol=0)


def test_a_tensor_may_start_at_any_byte(tmp_path):
    header = {
        "a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "b": {"dtype": "F32", "shape": [1], "data_offsets": [1, 5]},
    }
    text = json.dumps(header).encode()
    (tmp_path / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + b"\7\0\0\xc0\x3f")
    assert {key: t.item() for key, t in files.read_tensors(tmp_path).items()} == {"a": 7, "b": 1.5}


def test_no_file_is_mapped(read, adapter_copy, monkeypatch):
    expected = read(adapter_copy).content_hash

    def truncate():
        assert str(adapter_copy) not in Path("/proc/self/maps").read_text()
        os.truncate(adapter_copy / WEIGHTS, 0)

    before(monkeypatch, loader, "match_tensors", truncate)
    assert read(adapter_copy).content_hash == expected


@pytest.mark.parametrize("change", ["cut", "overwritten", "config", "shard"])
def test_a_change_during_a_read_is_refused(read, adapter_copy, monkeypatch, change):
    path, other = adapter_copy / WEIGHTS, doubled(adapter_copy)
    if change == "shard":
        save_in_shards(adapter_copy)
        path = min(adapter_copy.glob("*.safetensors"))
        other = path.read_bytes()[:-4] + bytes(4)
    actions = {
        "cut": lambda: os.truncate(path, 20_000),
        "config": lambda: edit_config(adapter_copy, lora_alpha=17),
    }
    action = actions.get(change, lambda: overwrite(path, other))
    before(monkeypatch, safetensors_format, "read_tensors", action)
    with pytest.raises(AdapterError, match="changed while it was being read"):
        read(adapter_copy)


@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_a_busy_writer_gives_the_old_weights_or_the_new_or_an_error(read, adapter_copy, mode):
    path = adapter_copy / WEIGHTS
    versions, hashes = [doubled(adapter_copy), path.read_bytes()], set()
    for data in versions:
        path.write_bytes(data)
        hashes.add(read(adapter_copy).content_hash)
    is_done = threading.Event()

    def write():
        for turn in range(24):
            overwrite(path, versions[turn % 2], mode)
            is_done.wait(0.01 * (turn % 6))
        is_done.set()

    writer = threading.Thread(target=write)
    writer.start()
    while not is_done.is_set():
        with contextlib.suppress(AdapterError):
            assert read(adapter_copy).content_hash in hashes
    writer.join()


@pytest.mark.parametrize("name", [files.CONFIG, *files.WEIGHTS])
@pytest.mark.parametrize("make", [os.mkfifo, Path.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_only_regular_files_are_read(read, adapter_copy, name, make):
    (adapter_copy / (name if name == files.CONFIG else WEIGHTS)).unlink()
    make(adapter_copy / name)
    with pytest.raises(AdapterError, match=f"{name} is not a regular file"):
        read(adapter_copy)


def test_sizes_are_refused_before_they_are_read(read, adapter_copy, monkeypatch):
    monkeypatch.setattr(files, "available_memory", lambda: 2**30)
    path = adapter_copy / WEIGHTS
    path.write_bytes((2**27).to_bytes(8, "little"))
    os.truncate(path, 2**28)
    with pytest.raises(AdapterError, match="claims 134,217,728 bytes, of at most 100,000,000"):
        read(adapter_copy)
    os.truncate(path, 2**30)
    with pytest.raises(AdapterError, match="over half of the free memory"):
        read(adapter_copy)
    path.unlink()
    torch.save({"a": torch.zeros(1).expand(2**40)}, adapter_copy / "adapter_model.bin")
    with pytest.raises(AdapterError, match="over half of the free memory"):
        read(adapter_copy)


@pytest.mark.parametrize("name", ["../outside.safetensors", "ABSOLUTE", "..", "", "a\0", 7, None])
def test_an_index_names_only_files_beside_it(read, adapter_copy, name):
    outside = shutil.copy(adapter_copy / WEIGHTS, adapter_copy.with_name("outside.safetensors"))
    index = save_in_shards(adapter_copy)
    keys = json.loads(index.read_text())["weight_map"]
    name = str(outside) if name == "ABSOLUTE" else name
    index.write_text(json.dumps({"weight_map": dict.fromkeys(keys, name)}))
    with pytest.raises(AdapterError, match="not a file in its folder"):
        read(adapter_copy)


def test_shards_must_agree_with_their_index(read, adapter_copy):
    index = save_in_shards(adapter_copy)
    first, second, _ = sorted(adapter_copy.glob("*.safetensors"))
    for damage, message in [
        (lambda: shutil.copy(first, second), "repeats another shard's"),
        (lambda: safetensors.torch.save_file({}, second), "which no shard holds"),
        (second.unlink, "00002-of-00003.safetensors cannot be read: No such file"),
        (lambda: index.write_text("{}"), "must have a weight_map"),
    ]:
        damage()
        with pytest.raises(AdapterError, match=message):
            read(adapter_copy)
