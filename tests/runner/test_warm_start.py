"""Cold and warm starts, each in a process of its own."""

import json
import shutil

import pytest

from tests.devices import DEVICES
from tests.models import make_adapter, make_model
from tests.processes import finish, spawn


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.long
def test_a_warm_start_needs_no_compiler_and_gives_the_same_output(tmp_path, device):
    model = make_model(tmp_path / "model", num_hidden_layers=4)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules="all-linear")

    def start(cache, environment=None, **settings):
        settings |= {"device": device, "cache_dir": str(cache), "kv_cache_memory_bytes": 2**22}
        settings |= {"max_loras": 2, "max_lora_rank": 16}
        arguments = ("-m", "tests.runner.starting", model, adapter, json.dumps(settings))
        return spawn(*arguments, **environment or {})

    def counters(report):
        return report["traces"], report["pieces_compiled"], report["pieces_loaded"]

    # Two start together, and one of them has random weights.
    together = [start(tmp_path / "cache"), start(tmp_path / "cache", load_format="dummy")]
    cold, dummy = (json.loads(finish(process)) for process in together)
    assert sorted(map(counters, (cold, dummy))) == [(0, 0, 4), (1, 4, 0)]

    moved = shutil.move(tmp_path / "cache", tmp_path / "moved")
    empty = {name: tmp_path / name for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    no_compilers = {"CXX": "/bin/false", "CC": "/bin/false"}
    warm = json.loads(finish(start(moved, empty | no_compilers, max_num_seqs=300)))
    assert counters(warm) == (0, 0, 4)
    assert warm["answers"] == cold["answers"] != dummy["answers"]
    assert not warm["unwanted imports"]
    assert not {"probe", "trace", "compile", "build kernels"} & warm["seconds"].keys()
    assert warm["fusions"] == cold["fusions"]
    assert not list(empty["TRITON_CACHE_DIR"].rglob("*.cubin"))


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), *DEVICES[1:]])
def test_workers_compile_what_the_engine_itself_would(tmp_path, device):
    model = make_model(tmp_path / "model")
    adapter = make_adapter(model, tmp_path / "adapter", target_modules="all-linear")

    def start(num_workers):
        settings = {"device": device, "cache_dir": str(tmp_path / str(num_workers))}
        settings |= {"kv_cache_memory_bytes": 2**22, "max_loras": 2, "max_lora_rank": 16}
        arguments = ("-m", "tests.runner.starting", model, adapter, json.dumps(settings))
        return spawn(*arguments, TORCHINDUCTOR_COMPILE_THREADS=num_workers)

    alone, helped = (json.loads(finish(process)) for process in [start(1), start(4)])
    assert not helped["warnings"]
    for name in ("answers", "fusions", "pieces_compiled"):
        assert helped[name] == alone[name]
