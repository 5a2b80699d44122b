"""`verify` on quantised bases: its bound, and its notice of an adapter that is on another base."""

import pytest
import torch

from compiled_lora import LLM
from compiled_lora.api.config import EngineConfig
from compiled_lora.cli import main
from compiled_lora.cli.trained_base import base_mismatch
from compiled_lora.model import quantized_ops
from compiled_lora.model.hf.build import load_reference_model
from compiled_lora.model.hf.simulation import simulate_fp8_inputs
from compiled_lora.ops.quantize_kv import widen
from tests.conftest import CPU
from tests.models import Oracle, edit_config, generate, make_adapter, ours
from tests.quantization.published import quantized_weights

FP8 = ["--quantization", "fp8"]
FP8_CACHE = ["--kv-cache-dtype", "fp8"]
OK = "OK: the adapter is applied"


def verify(model, adapter, *flags, device="cpu"):
    engine = ["--no-compile", "--skip-tokenizer-init", "--device", device]
    main(["verify", str(model), str(adapter), *engine, "--gpu-memory-utilization", "0.05", *flags])


@pytest.fixture
def fp8_arithmetic(monkeypatch):
    """The CPU then rounds activations as a GPU of sm_89 or later does."""
    monkeypatch.setattr(quantized_ops, "has_fp8_arithmetic", lambda _: True)


@pytest.mark.parametrize("name", ["bnb-nf4", "gpt-oss", "ct-fp8-channel"])
def test_in_float32_a_quantised_base_has_the_usual_tolerance(published, capsys, name):
    checkpoint = published(name)
    verify(checkpoint.folder, checkpoint.loras[-1].lora_path)
    output = capsys.readouterr().out
    assert "(at most 2.00e-03)" in output
    assert OK in output


@pytest.mark.usefixtures("fp8_arithmetic")
@pytest.mark.parametrize(
    ("family", "flags", "rounded"),
    [
        ("llama", FP8_CACHE, "float32, with its KV cache rounded"),
        ("llama", [*FP8, "--dtype", "bfloat16"], "bfloat16, with its activations rounded"),
        ("gpt_oss", [*FP8, *FP8_CACHE, "--dtype", "float16"], "activations and KV cache rounded"),
    ],
)
def test_the_bound_follows_what_the_engine_rounds(tiny, capsys, family, flags, rounded):
    setup = tiny(family)
    verify(setup.model, setup.loras[0].lora_path, *flags)
    output = capsys.readouterr().out
    assert rounded in output
    assert OK in output


@pytest.mark.gpu
def test_on_a_gpu(llama, capsys):
    flags = [*FP8, *FP8_CACHE, "--dtype", "bfloat16"]
    verify(llama.model, llama.loras[0].lora_path, *flags, device="cuda")
    assert OK in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_the_simulation_rounds_the_inputs_that_the_engine_does(tiny, monkeypatch, family):
    """In float32, where nothing else is rounded. A tie may go either way, hence the median."""
    monkeypatch.setattr(quantized_ops, "multiplies_in_fp8", lambda *_: True)
    setup = tiny(family)
    llm = LLM(setup.model, quantization="fp8", compile=False, **CPU)
    # PEFT merges an adapter into the experts, so there its LoRA would read the rounded input.
    lora = setup.loras[0] if family in ("llama", "gpt2") else None
    outputs = generate(llm, [lora], [3, 4, 5, 6, 7])
    config = EngineConfig(model=str(setup.model), quantization="fp8")
    oracle = Oracle(load_reference_model(config, torch.device("cpu"), torch.float32))

    def difference():
        errors = [ours(output) - oracle.for_output(output, lora) for output in outputs]
        return torch.cat(errors).abs().median()

    assert difference() > 2e-2
    decoder = llm.llm_engine.core.executor.runner.decoder
    simulate_fp8_inputs(oracle.base, quantized_weights(decoder.model))
    assert difference() < 2e-3


def test_a_cache_that_is_read_with_the_wrong_scales_is_a_mismatch(llama, capsys, monkeypatch):
    monkeypatch.setattr("compiled_lora.ops.attention.widen", lambda c, dtype: 2 * widen(c, dtype))
    with pytest.raises(SystemExit, match="1"):
        verify(llama.model, llama.loras[0].lora_path, *FP8_CACHE)
    assert "MISMATCH" in capsys.readouterr().out


def test_an_effect_below_the_rounding_is_not_blamed_on_training(llama, tmp_path, capsys):
    adapter = make_adapter(llama.model, tmp_path, strength=1e-3, target_modules=["q_proj"])
    with pytest.raises(SystemExit, match="1"):
        verify(llama.model, adapter, *FP8_CACHE)
    assert "by less than the engine's rounding" in capsys.readouterr().out


def test_a_qlora_adapter_on_another_base_is_pointed_out(llama, adapter_copy, capsys):
    edit_config(adapter_copy, base_model_name_or_path="acme/Tiny-1B-bnb-4bit")
    verify(llama.model, adapter_copy)
    output = capsys.readouterr().out
    assert "OTHER BASE: it was trained on the 4-bit base 'acme/Tiny-1B-bnb-4bit'" in output
    assert "--quantization bitsandbytes" in output
    verify(llama.model, adapter_copy, "--quantization", "bitsandbytes")
    assert "OTHER BASE" not in capsys.readouterr().out


SILENT, BY_MODEL, BY_FLAG_TOO = "nothing", "as MODEL", "--quantization bitsandbytes"


@pytest.mark.parametrize(
    ("trained_on", "served", "advice"),
    [
        ("acme/Tiny-AWQ", None, BY_MODEL),
        ("acme/Tiny-AWQ", "awq", SILENT),
        ("acme/Tiny-AWQ", "gptq", BY_MODEL),
        ("acme/Tiny-GPTQ-Int4", "bitsandbytes", BY_MODEL),
        ("acme/Tiny-GPTQ-Int8", None, SILENT),
        ("acme/Tiny-quantized.w4a16", "ct-w4a16", SILENT),
        ("acme/Tiny-quantized.w4a16", "fp8-block", BY_MODEL),
        ("acme/Tiny-quantized.w4a16", "bitsandbytes", BY_MODEL),
        ("acme/Tiny-bnb-4bit", "fp8", BY_FLAG_TOO),
        ("acme/Tiny-bnb-4bit", "bnb-nf4", SILENT),
        ("acme/Tiny-unsloth-bnb-4bit", "bitsandbytes", BY_MODEL),
        ("awq-lab/Hawqeye-14bit", None, SILENT),
        ("x" * 5000, None, SILENT),
        (None, None, SILENT),
        # A folder's config counts, whatever its name.
        ("folder:ct-mxfp4", None, BY_MODEL),
        ("folder:ct-mxfp4", "ct-mxfp4", SILENT),
        ("folder:ct-mxfp4", "ct-nvfp4", BY_MODEL),
        ("folder:ct-fp8-block", None, SILENT),
        ("folder:bnb-nf4", None, BY_FLAG_TOO),
        ("folder:bnb-fp4", "bitsandbytes", BY_MODEL),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_said_of_the_base(llama, published, tmp_path, trained_on, served, advice):
    if str(trained_on).startswith("folder:"):
        (tmp_path / "trained-on").symlink_to(published(trained_on.removeprefix("folder:")).folder)
        trained_on = str(tmp_path / "trained-on")
    if served in (None, "fp8", "bitsandbytes"):
        config = EngineConfig(model=str(llama.model), quantization=served)
    else:
        config = EngineConfig(model=str(published(served).folder))
    assert (base_mismatch(trained_on, config) or SILENT).endswith(advice)
