"""An adapter is read, packed, checked and hashed in pieces, and no piece is lost."""

import math
import os

import pytest
import torch

from compiled_lora import AdapterError
from compiled_lora.adapters import loader
from compiled_lora.adapters.peft import files, safetensors_format
from compiled_lora.adapters.peft.deltas import Deltas, Factor
from compiled_lora.adapters.store import copies, packing
from compiled_lora.adapters.store.copies import Copy, copy_all
from tests.devices import DEVICES
from tests.models import WEIGHTS, edit_tensors

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def targets(llama):
    return llama.engine().llm_engine.core.executor.targets


def make_pieces_small(monkeypatch):
    """So that a tiny adapter has many, and the last of each kind is short."""
    monkeypatch.setattr(safetensors_format, "_BYTES_READ_AT_ONCE", 1001)
    monkeypatch.setattr(copies, "_BATCH_ELEMENTS", 301)
    monkeypatch.setattr(packing, "_ELEMENTS_CHECKED_AT_ONCE", 1001)
    monkeypatch.setattr(loader, "_BYTES_HASHED_AT_ONCE", 1001)


def with_element(folder, key, index, value):
    def change(tensors):
        tensors[key].view(-1)[index] = value
        return tensors

    edit_tensors(folder, change)


def test_the_size_of_the_pieces_changes_no_weight(llama, targets, monkeypatch):
    load = loader.AdapterLoader(targets, 10**8).load
    whole = [load(lora).values for lora in llama.loras]
    make_pieces_small(monkeypatch)
    torch.testing.assert_close([load(lora).values for lora in llama.loras], whole, rtol=0, atol=0)


def test_every_tensor_reaches_the_hash_and_the_check(read, adapter_copy, monkeypatch):
    make_pieces_small(monkeypatch)
    keys = list(files.read_tensors(adapter_copy))
    hashes = {read(adapter_copy).content_hash}
    monkeypatch.setattr(files, "_CLOCK_TICK_SECONDS", 0)
    for index, key in enumerate(keys):
        with_element(adapter_copy, key, -1, [math.nan, math.inf, -math.inf][index % 3])
        module = key.removeprefix("base_model.model.").partition(".lora_")[0]
        with pytest.raises(AdapterError, match=f"NaN or infinite .* at {module}"):
            read(adapter_copy)
        with_element(adapter_copy, key, -1, 7)
        hashes.add(read(adapter_copy).content_hash)
    assert len(hashes) == len(keys) + 1


def test_finite_weights_pass_even_if_their_sum_overflows(read, adapter_copy):
    edit_tensors(adapter_copy, lambda own: {k: torch.full_like(t, 1e37) for k, t in own.items()})
    read(adapter_copy)


def test_a_read_that_gives_less_than_was_asked_goes_on(adapter_copy, monkeypatch):
    expected, preadv = files.read_tensors(adapter_copy), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, [into[0][:777]], at))
    torch.testing.assert_close(files.read_tensors(adapter_copy), expected, rtol=0, atol=0)


def test_a_file_that_ends_early_leaves_no_tensor_unread(adapter_copy, monkeypatch):
    make_pieces_small(monkeypatch)
    path = adapter_copy / WEIGHTS
    with path.open("rb") as file:
        entries = safetensors_format.read_header(file, path.stat().st_size)
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(ValueError, match="ends before its last tensor"):
            safetensors_format.read_tensors(file, entries)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_copy_is_rounded_once(device, dtype):
    sources = [torch.randn(40, 16).to(device, own) for own in DTYPES for _ in range(2)]
    scales = [1.0, 1 / 3] * len(DTYPES)
    targets = torch.zeros(len(sources), 40, 16, dtype=dtype, device=device)
    copy_all(map(Copy, sources, targets, scales), targets.device)
    expected = [source.float() * scale for source, scale in zip(sources, scales, strict=True)]
    assert torch.equal(targets, torch.stack(expected).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [8, 16, 40])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gpu_packs_as_the_host_does(targets, rank, dtype):
    pairs = {
        index: (torch.randn(rank, site.in_features), torch.randn(site.out_features, rank))
        for index, site in enumerate(targets.sites)
        if "_proj" in site.name
    }

    def pack(device):
        deltas = Deltas(targets.vocab_size)
        for index, (a, b) in pairs.items():
            factor = Factor(a.to(device, dtype), b.to(device, dtype), scale=1 / 3)
            deltas.at_site(index).factors.append(factor)
        packer = packing.Packer(deltas, targets.sites, torch.bfloat16)
        values = torch.zeros(packer.size, dtype=torch.bfloat16, device=device)
        packer.fill(values)
        assert packer.find_non_finite(values) is None
        packed = values.to("cpu", copy=True)
        values[-1] = math.nan
        return packed, packer.find_non_finite(values)

    (on_host, name_on_host), (on_gpu, name_on_gpu) = pack("cpu"), pack("cuda")
    assert torch.equal(on_gpu, on_host)
    assert name_on_gpu == name_on_host == targets.sites[max(pairs)].name
