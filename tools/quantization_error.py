"""Each quantised format's memory, and its error against the unquantised model, on the CPU.

python -m tools.quantization_error [--model NAME] [--formats NAME ...]

The engine runs each format in bfloat16, teacher-forced over the start of LICENSE and the model's
own answers, and is compared with its own run of the unquantised model in float32. Checkpoints are
written by compressed-tensors and bitsandbytes, rounded to nearest with no calibration data.
"""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from compiled_lora import LLM, SamplingParams
from compiled_lora.model import quantized_ops
from compiled_lora.runner.memory import count_weight_bytes

LICENSE_TOKENS = 1024
ANSWER_TOKENS = 128
QUESTIONS = (  # model-written
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a short story about a lighthouse keeper.",
    "What were the main causes of the French Revolution?",
    "Give a recipe for lentil soup.",
    "A train covers 150 km in 100 minutes. Work out its speed, step by step.",
    "Write an email that asks a landlord to repair a heater.",
    "Compare TCP and UDP.",
)
SETTINGS: dict[str, Any] = {
    "device": "cpu",
    "compile": False,
    "enable_lora": False,
    "enable_prefix_caching": False,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 2**29,
}


class Passage(NamedTuple):
    """Tokens to force. Only the distributions that predict those from `first_scored` on count."""

    token_ids: list[int]
    first_scored: int


class Format(NamedTuple):
    """How to get one row of the table."""

    settings: Mapping[str, Any] = {}
    write: Callable[[str, Path], None] | None = None
    """Saves a model's quantised checkpoint in a folder."""
    has_fp8_inputs: bool = False
    """Whether to round activations, as the engine does on a GPU with FP8 arithmetic."""


def write_compressed_tensors(preset: str, group_size: int | None, name: str, folder: Path) -> None:
    """Every linear but the head, by one of the library's presets."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = group_size or scheme.weights.group_size
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if isinstance(module, nn.Linear) and hasattr(module, "weight_scale"):
            _scale_by_extremes(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def _scale_by_extremes(linear: nn.Linear, arguments: Any) -> None:
    """Fill in the scales, which the library leaves to its caller."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = linear.weight.data
    height, width = arguments.block_structure or (1, arguments.group_size)
    padded = F.pad(weight, (0, -linear.in_features % width, 0, -linear.out_features % height))
    blocks = padded.view(len(padded) // height, height, -1, width)
    found = {}
    if hasattr(linear, "weight_global_scale"):
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    found["weight_scale"], found["weight_zero_point"] = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, found.get("weight_global_scale")
    )
    for part, values in found.items():
        linear.get_parameter(part).data.copy_(values)


def write_bitsandbytes_fp4(name: str, folder: Path) -> None:
    config = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
        load_in_4bit=True, bnb_4bit_quant_type="fp4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
    )
    model.save_pretrained(folder)


def _preset(name: str, group_size: int | None = None) -> Callable[[str, Path], None]:
    return functools.partial(write_compressed_tensors, name, group_size)


# W4A16's usual groups of 128 do not divide SmolLM2's widths.
FORMATS = {
    "bf16": Format(),
    "fp8-weights": Format({"quantization": "fp8"}),
    "fp8": Format({"quantization": "fp8"}, has_fp8_inputs=True),
    "fp8-block-weights": Format(write=_preset("FP8_BLOCK")),
    "fp8-block": Format(write=_preset("FP8_BLOCK"), has_fp8_inputs=True),
    "nf4": Format({"quantization": "bitsandbytes"}),
    "bitsandbytes-fp4": Format(write=write_bitsandbytes_fp4),
    "w4a16-g64": Format(write=_preset("W4A16", 64)),
    "w4a16-g64-asymmetric": Format(write=_preset("W4A16_ASYM", 64)),
    "nvfp4": Format(write=_preset("NVFP4A16")),
    "mxfp4": Format(write=_preset("MXFP4A16")),
    "fp8-kv-cache": Format({"kv_cache_dtype": "fp8"}),
}


def make_passages(llm: LLM) -> list[Passage]:
    """The start of LICENSE, and this engine's greedy answer to each question."""
    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    passages = [Passage(llm.get_tokenizer().encode(text)[:LICENSE_TOKENS], 1)]
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS)
    for output in llm.chat(chats, params, use_tqdm=False):
        prompt = list(output.prompt_token_ids)
        passages.append(Passage([*prompt, *output.outputs[0].token_ids], len(prompt)))
    return passages


def logprobs(llm: LLM, passages: Sequence[Passage]) -> Tensor:
    """[tokens, vocabulary]. Outputs give only the top of each row, so this watches the head."""
    runner = llm.llm_engine.core.executor.runner
    compute_logits = runner.compute_logits
    seen: list[Tensor] = []

    def record(*arguments: Any) -> tuple[Tensor, Tensor]:
        hidden_states, logits = compute_logits(*arguments)
        seen.append(logits.float().log_softmax(-1))
        return hidden_states, logits

    rows = []
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    with mock.patch.object(runner, "compute_logits", record):
        for token_ids, first_scored in passages:
            seen.clear()
            llm.generate({"prompt_token_ids": token_ids}, params, use_tqdm=False)
            every_row = torch.cat(seen)
            assert len(every_row) == len(token_ids)
            rows.append(every_row[first_scored - 1 : -1])
    return torch.cat(rows)


def measure(model: str, format: Format, passages: Sequence[Passage], exact: Tensor) -> str:
    """The weights' MiB, the mean KL divergence in nats, and how often the top tokens agree."""
    with contextlib.ExitStack() as stack:
        checkpoint = model
        if format.write:
            checkpoint = stack.enter_context(tempfile.TemporaryDirectory())
            format.write(model, Path(checkpoint))
        if format.has_fp8_inputs:
            stack.enter_context(
                mock.patch.object(quantized_ops, "has_fp8_arithmetic", return_value=True)
            )
        settings = {**SETTINGS, "dtype": "bfloat16", "skip_tokenizer_init": True, **format.settings}
        llm = stack.enter_context(LLM(checkpoint, **settings))
        num_bytes = count_weight_bytes(llm.llm_engine.core.executor.runner.decoder.model)
        found = logprobs(llm, passages)
    divergence = F.kl_div(found, exact, reduction="batchmean", log_target=True)
    agreement = (found.argmax(-1) == exact.argmax(-1)).float().mean()
    return f"{num_bytes / 2**20:.0f} | {divergence:.4f} | {agreement:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    with LLM(options.model, dtype="float32", **SETTINGS) as llm:
        passages = make_passages(llm)
        exact = logprobs(llm, passages)
    print(f"{options.model}, over {len(exact)} tokens\n")
    print("| Format | Weights, MiB | KL divergence | Top-1 agreement |\n|---|---|---|---|")
    for name in options.formats:
        print(f"| {name} | {measure(options.model, FORMATS[name], passages, exact)} |", flush=True)


if __name__ == "__main__":
    main()
