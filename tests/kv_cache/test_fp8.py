"""`kv_cache_dtype="fp8"` through the engine, against PEFT with the same rounding simulated."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from compiled_lora import LLM, UnsupportedModelError
from compiled_lora.kv_cache.spec import KVScales
from compiled_lora.model.hf.simulation import simulate_fp8_kv_cache
from tests import test_gpu
from tests.conftest import CPU
from tests.distributed.conftest import TWO, ranks_on_threads  # noqa: F401
from tests.models import (
    ADAPTERS,
    Oracle,
    generate,
    make_model,
    make_requests,
    ours,
    scored,
)
from tests.speculation.conftest import greedy
from tests.speculation.eagle import Head
from tests.watching import watching_builds

FP8 = {"kv_cache_dtype": "fp8", "compile": False}
LENGTHS = [5, 130, 1, 33]


class Setup:
    """A model whose checkpoint has other scales for each layer, and an adapter for it."""

    def __init__(self, folder, family="llama", device="cpu", has_scales=True, **sizes):
        self.model = self.plain = make_model(folder / "model", family, device, **sizes)
        self.device = device
        strength = 0.05 if device == "cpu" else 0.01
        adapter = {"r8": ADAPTERS["r8"]}
        (lora,) = make_requests(self.model, folder, adapter, strength=strength, device=device)
        self.loras = [lora, None]
        self.exact = Oracle(self.model, device=device)
        names = [name for name, _ in self.exact.base.named_modules() if name.endswith("self_attn")]
        self.scales = dict.fromkeys(names, KVScales(1.0, 1.0))
        if has_scales:
            own = names[: len(names) - getattr(self.exact.base.config, "num_kv_shared_layers", 0)]
            scales = [KVScales(0.011 * (i + 1), 0.007 * (i + 1)) for i in range(len(own))]
            by_name = dict(zip(own, scales, strict=True))
            self.model = with_kv_scales(self.plain, folder / "scaled", by_name)
            # The tiny models that share KV do so in the owners' order.
            self.scales = {name: scales[i % len(scales)] for i, name in enumerate(names)}

    def errors(self, outputs, dtype=torch.float32):
        """The engine's and the simulation's differences from PEFT in float32."""
        simulated = Oracle(self.plain, dtype, self.device)
        simulate_fp8_kv_cache(simulated.base, self.scales)
        truth, simulation = (
            torch.cat([oracle.for_output(output, output.lora_request) for output in outputs])
            for oracle in (self.exact, simulated)
        )
        return torch.cat([ours(output) for output in outputs]) - truth, simulation - truth

    def assert_within_bound(self, outputs, dtype):
        for lora in self.loras:
            own = [output for output in outputs if output.lora_request == lora]
            engines, simulations = self.errors(own, dtype)
            assert engines.norm() <= 2 * simulations.norm()

    def assert_matches(self, outputs):
        """In float32 the engine makes the simulation's very errors.

        Only by the median: a number on a tie may round either way, which changes the rows after it.
        """
        engines, simulations = self.errors(outputs)
        assert (engines - simulations).abs().median() < 2e-3 < simulations.abs().median() / 2
        assert engines.norm() <= 2 * simulations.norm()


def with_kv_scales(model, folder, scales):
    """A copy of a model in which only the KV cache is quantised, in compressed-tensors' form."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": scheme | {"dynamic": False},
        "quantization_status": "frozen",
    }
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for name, (key, value) in scales.items():
        tensors |= {f"{name}.k_scale": torch.tensor(key), f"{name}.v_scale": torch.tensor(value)}
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return Setup(tmp_path_factory.mktemp("scaled"))


@pytest.mark.parametrize(
    ("family", "has_scales"),
    [
        ("gemma2", True),  # windows and soft-capping
        ("gpt_oss", False),  # sinks
        ("gemma4_text-e2b", True),  # layers that share KV
        ("qwen3_5_text", True),  # recurrent state
        ("deepseek_v3", False),  # keys and values of two sizes
    ],
)
def test_families(tmp_path, family, has_scales):
    setup = Setup(tmp_path, family, has_scales=has_scales)
    setup.assert_matches(generate(LLM(setup.model, **CPU | FP8), setup.loras, LENGTHS))


def test_it_holds_twice_the_tokens_in_16_bits(scaled):
    settings = CPU | FP8 | {"dtype": "bfloat16", "kv_cache_memory_bytes": 3 * 2**20}
    plain, fp8 = (
        LLM(scaled.model, **settings | {"kv_cache_dtype": name}) for name in ("auto", "fp8_e4m3")
    )
    # Page 0 is for padding.
    plain_pages, fp8_pages = (llm.llm_engine.core.limits.num_pages + 1 for llm in (plain, fp8))
    assert fp8_pages == 2 * plain_pages
    scaled.assert_within_bound(generate(fp8, scaled.loras, LENGTHS), torch.bfloat16)


def test_a_16_bit_cache_leaves_the_scales_unused(scaled):
    for output in generate(LLM(scaled.model, **CPU, compile=False), scaled.loras, [9, 9]):
        scaled.exact.assert_matches(output)


def test_a_cached_prefix_is_reused(scaled):
    llm = LLM(scaled.model, **CPU | FP8)
    params = greedy(8, logprobs=5)
    _, again = (generate(llm, scaled.loras, [130, 140], params) for _ in range(2))
    assert all(output.num_cached_tokens == 128 for output in again)
    scaled.assert_matches(again)


def test_layers_share_their_pieces_and_one_entry_serves_other_scales(scaled, tmp_path):
    settings = CPU | FP8 | {"compile": True, "cache_dir": tmp_path / "cache"}
    cold = LLM(scaled.model, **settings)
    assert cold.compile_stats.pieces_compiled == 4
    scaled.assert_matches(generate(cold, scaled.loras, LENGTHS))
    unscaled = Setup(tmp_path, has_scales=False)
    warm = LLM(unscaled.model, **settings)
    assert warm.compile_stats.pieces_compiled == 0
    unscaled.assert_matches(generate(warm, unscaled.loras, LENGTHS))


@pytest.mark.usefixtures("ranks_on_threads")
def test_two_ranks(scaled):
    with LLM(scaled.model, **TWO | FP8) as llm:
        scaled.assert_matches(generate(llm, scaled.loras, LENGTHS))


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_speculation(tmp_path, method):
    setup = Setup(tmp_path, num_hidden_layers=8 if method == "eagle3" else 3)
    draft = setup.model
    if method == "eagle3":
        draft = Head(setup.exact.base, torch.arange(250)).save(tmp_path / "head")
    config = {"method": method, "model": draft, "num_speculative_tokens": 3, "adaptive": False}
    llm = LLM(setup.model, speculative_config=config, max_num_seqs=8, **CPU | FP8)
    setup.assert_matches(generate(llm, setup.loras, [5, 9, 7, 3], greedy(9, logprobs=5)))
    assert llm.speculation_stats[None].num_drafts
    if method == "draft_model":
        assert llm.speculation_stats[None].rate > 0.9


def test_scales_for_a_module_that_does_not_attend_are_refused(scaled):
    decoder = LLM(scaled.model, **CPU | FP8).llm_engine.core.executor.runner.decoder
    stray = {"model.layers.0.mlp": KVScales(1.0, 1.0)}
    with pytest.raises(UnsupportedModelError, match=r"KV scales for model\.layers\.0\.mlp"):
        type(decoder)(decoder.model, decoder.spec, enable_lora=False, kv_scales=stray)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "fuses_the_write"), [("qwen3", True), ("gemma4_text-e2b", False)]
)
def test_compiled_with_cuda_graphs(tmp_path, family, fuses_the_write):
    setup = Setup(tmp_path, family, "cuda", **test_gpu.COMMON | test_gpu.WIDTHS[family])
    with LLM(setup.model, dtype="bfloat16", kv_cache_dtype="fp8", **test_gpu.SETTINGS) as llm:
        llm.llm_engine.core.executor.capture_remaining_graphs()
        with watching_builds() as late_builds:
            batches = [generate(llm, setup.loras, batch, scored(6)) for batch in test_gpu.BATCHES]
        assert not late_builds
        assert llm.compile_stats.graphs_captured
        assert bool(llm.compile_stats.fusions["fuse_rotary"]) == fuses_the_write
    outputs = [output for batch in batches for output in batch]
    setup.assert_within_bound(outputs, torch.bfloat16)
