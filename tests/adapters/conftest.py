import contextlib
import shutil

import pytest

from compiled_lora import LLM, LoRARequest
from compiled_lora.adapters.loader import AdapterLoader
from tests.conftest import CPU
from tests.models import WEIGHTS, edit_config


@pytest.fixture
def read(llama):
    """read(path): an adapter for the tiny Llama, loaded and not served."""
    targets = llama.engine().llm_engine.core.executor.targets
    return lambda path, room=10**8: (
        AdapterLoader(targets, room).load(LoRARequest("test", 1, path)).adapter
    )


@pytest.fixture
def engine_on(llama):
    """engine_on(device, **settings): an eager engine, which is closed after the test."""

    def start(device, model=llama.model, **settings):
        own = {"device": device, "compile": False, "gpu_memory_utilization": 0.03}
        return engines.enter_context(LLM(model, **CPU | own | settings))

    with contextlib.ExitStack() as engines:
        yield start


def variants(lora, folder, count):
    """Adapters that share a file of weights, and differ in alpha."""
    for index in range(count):
        (own := folder / f"variant{index}").mkdir()
        (own / WEIGHTS).symlink_to(lora.lora_path / WEIGHTS)
        shutil.copy(lora.lora_path / "adapter_config.json", own)
        edit_config(own, lora_alpha=8 + index / 8)
        yield LoRARequest(own.name, 100 + index, own)
