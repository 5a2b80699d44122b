import gc
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from compiled_lora import LLM
from tests.models import Oracle, adapters_for, make_model, make_requests

# Small enough that ordinary prompts are split into chunks.
CPU = {"device": "cpu", "skip_tokenizer_init": True, "max_num_batched_tokens": 100}
# An engine reserves a quarter of the free RAM. Linux refuses to fork a process that holds several.
LONG_LIVED = {"gpu_memory_utilization": 0.01}


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """One for all of xdist's workers, so that each model is compiled once."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILED_LORA_CACHE_DIR", str(shared / "cache"))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family): a model, its adapters, its oracle, and engines that are built only once."""
    families = {}

    def build(family="llama"):
        if family not in families:
            folder = tmp_path_factory.mktemp(family)
            model, engines = make_model(folder / "model", family), {}

            def engine(compile=False):
                if compile not in engines:
                    engines[compile] = LLM(model, compile=compile, **CPU, **LONG_LIVED)
                return engines[compile]

            loras = make_requests(model, folder, adapters_for(family))
            families[family] = SimpleNamespace(
                model=model, loras=loras, oracle=Oracle(model), engine=engine
            )
        return families[family]

    return build


@pytest.fixture
def llama(tiny):
    return tiny("llama")


@pytest.fixture
def eager(llama):
    """eager(**settings): a fresh engine for the tiny Llama."""
    return lambda **settings: LLM(llama.model, **CPU | {"compile": False} | settings)


@pytest.fixture
def adapter_copy(llama, tmp_path):
    """A copy of the rank-8 adapter, to damage."""
    return shutil.copytree(llama.loras[0].lora_path, tmp_path / "adapter")


@pytest.fixture
def frozen_heap():
    """For a test that is timed: collections visit its own objects, and not earlier tests'."""
    gc.freeze()
    yield
    gc.unfreeze()
