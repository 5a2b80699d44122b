import pytest
import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx.experimental.proxy_tensor import make_fx

from compiled_lora.compiler import build, internals


@pytest.fixture
def without_inductor(monkeypatch, tmp_path):
    """Pieces are traced, split and rewritten by our passes, and then run as FX graphs."""
    modules = []

    def compile_piece(piece, inputs, settings):
        functional = torch.func.functionalize(piece)
        modules.append(make_fx(functional, select_decomp_table(), "symbolic")(*inputs))
        remove_noop_ops(modules[-1].graph)  # as Inductor does before our passes
        settings["post_grad_custom_pre_pass"](modules[-1].graph)
        modules[-1].recompile()
        return bytes([len(modules) - 1])

    monkeypatch.setattr(internals, "compile_piece", compile_piece)
    monkeypatch.setattr(internals, "load_piece", lambda data: modules[data[0]])
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a worker has none of this
    monkeypatch.setattr(build, "GPU_ONLY", ())
    monkeypatch.setenv("COMPILED_LORA_CACHE_DIR", str(tmp_path))
