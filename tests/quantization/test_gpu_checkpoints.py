"""Each format on a GPU, against PEFT on the weights as its library reads them."""

import pytest
import torch

from compiled_lora import LLM
from tests.models import Oracle, generate, ours, scored
from tests.quantization.checkpoints import WRITERS
from tests.quantization.published import (
    NOT_SERVED,
    load,
    quantized_weights,
    text_values_of,
    values_of,
)

pytestmark = pytest.mark.gpu

DEVICE = "cuda:0"
SETTINGS = {"skip_tokenizer_init": True, "compile": False, "device": DEVICE}
SETTINGS |= {"max_num_batched_tokens": 256, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**26}
SETTINGS |= {"max_loras": 4, "max_lora_rank": 16, "gpu_memory_utilization": 0.2}


@pytest.mark.parametrize("name", WRITERS)
def test_values_are_the_librarys(published, name):
    checkpoint = published(name)
    found = values_of(load(checkpoint.folder, DEVICE, **checkpoint.settings).model)
    expected = text_values_of(checkpoint.dequantized)
    # A GPU sums a mean in its own order, and divides by multiplying with the reciprocal.
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, check_device=False)


def _through_fp8(x):
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)


def simulate_fp8_activations(model, weights):
    """Round each token's inputs to those of `weights` that ask for it. LoRA's stay as they are."""
    paths = {name.rpartition(".")[0] for name, weight in weights.items() if weight.quantizes_inputs}
    for name, module in model.named_modules():
        if name.replace("language_model.", "") not in paths:
            continue
        module.register_forward_pre_hook(lambda _, args: (_through_fp8(args[0]), *args[1:]))
        if gate := getattr(module, "_apply_gate", None):
            module._apply_gate = lambda gate_up, gate=gate: _through_fp8(gate(gate_up))  # noqa: SLF001


def assert_within_twice_pefts_error(outputs, dequantized, weights):
    """PEFT's in bfloat16, with its inputs rounded to FP8 wherever `weights` have ours rounded."""
    exact, rounded = (Oracle(dequantized, device=DEVICE) for _ in range(2))
    for parameter in rounded.base.parameters():  # RoPE's buffers stay in float32
        parameter.data = parameter.data.bfloat16()
    simulate_fp8_activations(rounded.base, weights)
    truth, pefts = (
        torch.cat([oracle.for_output(output, output.lora_request) for output in outputs])
        for oracle in (exact, rounded)
    )
    found = torch.cat([ours(output) for output in outputs])
    assert (found - truth).norm() <= 2 * (pefts - truth).norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in WRITERS if name not in NOT_SERVED])
def test_matches_peft(published, name, dtype):
    checkpoint = published(name)
    loras = [*checkpoint.loras, None]
    with LLM(checkpoint.folder, dtype=dtype, **SETTINGS, **checkpoint.settings) as llm:
        outputs = generate(llm, loras, [90, 130, 70, 1, 5, 33], scored(6))
    if dtype == "float32":
        exact = Oracle(checkpoint.dequantized)
        for output in outputs:
            exact.assert_matches(output)
    else:
        weights = quantized_weights(load(checkpoint.folder, "meta", **checkpoint.settings).model)
        assert_within_twice_pefts_error(outputs, checkpoint.dequantized, weights)
