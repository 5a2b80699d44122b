"""Set every text-generating architecture of transformers, at a tiny size, against PEFT.

    python -m tools.sweep [MODEL_TYPE ...] [--images] [--jobs 2] [--json FILE]

Each one `matches`, or is `refused` for a feature that is named. `unbuilt` means that transformers
or PEFT cannot run the tiny model themselves. `wrong` and `crashed` are faults, and fail the run.
With --images, it is the multimodal ones, on a prompt with two images.
"""

import argparse
import copy
import json
import logging
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

from compiled_lora import (
    LLM,
    AdapterError,
    LoRARequest,
    RequestError,
    RequestOutput,
    SamplingParams,
    UnsupportedModelError,
)
from compiled_lora.model.hf.processor import sample_image
from tools.tiny_configs import tiny_config
from tools.tiny_vision import make_vision_model

TOLERANCE = 2e-3
_MAX_PARAMETERS = 300_000_000
_PROMPT_LENGTHS = (90, 30, 1)
_SETTINGS: dict[str, Any] = {
    "device": "cpu",
    "compile": False,
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 50,  # so that a prompt is cut, and shares a step with others
    "kv_cache_memory_bytes": 2**28,
}
_FOR_IMAGES = {"skip_tokenizer_init": False, "max_model_len": 2**14, "max_num_batched_tokens": 300}


class Result(NamedTuple):
    """What came of one architecture."""

    verdict: str
    detail: str


def architectures(*, with_images: bool = False) -> list[str]:
    if with_images:
        return sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted({*causal, *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES})


def check(model_type: str) -> Result:
    """Save a tiny model and an adapter on its linears, serve them, and compare."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            base = make_model(model_type, Path(folder, "model"))
            adapted = _make_adapter(base, Path(folder, "adapter"))
        except Exception as error:
            return Result("unbuilt", _first_line(error))
        try:
            outputs, note = _serve(Path(folder))
        except UnsupportedModelError as error:
            return Result(
                "refused", _first_line(error).rpartition("served: ")[2].replace(folder, "")
            )
        except Exception as error:
            return _crash(error)
    distance = max(_distance(o, adapted if o.lora_request else base) for o in outputs)
    return Result("matches" if distance <= TOLERANCE else "wrong", f"{distance:.1e} {note}")


def check_images(model_type: str) -> Result:
    """Likewise for a prompt with images, which the model's own processor gives to PEFT."""
    images = [sample_image(100, 60), sample_image(56, 120)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            base, processor = make_vision_model(model_type, Path(folder, "model"))
            text = "a {0} b {0} what is it?".format(getattr(processor, "image_token", ""))
            inputs = processor(
                images=[images], text=[text], add_special_tokens=True, return_tensors="pt"
            )
            adapted = _make_adapter(base, Path(folder, "adapter"))
            with torch.no_grad():
                expected = adapted(**inputs, use_cache=False).logits[0].log_softmax(-1)
        except Exception as error:
            return Result("unbuilt", _first_line(error))
        prompt = {"prompt": text, "multi_modal_data": {"image": images}}
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        lora = LoRARequest("adapter", 1, Path(folder, "adapter"))
        try:
            with LLM(Path(folder, "model"), **_SETTINGS | _FOR_IMAGES) as llm:
                (output,) = llm.generate(prompt, params, lora_request=lora, use_tqdm=False)
        except (UnsupportedModelError, RequestError, AdapterError) as error:
            return Result("refused", _first_line(error).replace(folder, ""))
        except Exception as error:
            return _crash(error)
    token_ids = inputs["input_ids"][0].tolist()
    if output.prompt_token_ids != token_ids:
        return Result("wrong", "its tokens are not the processor's")
    pairs = zip((output.prompt_logprobs or ())[1:], token_ids[1:], strict=True)
    ours = torch.tensor([entry[token].logprob for entry, token in pairs if entry])
    distance = (ours - expected[range(len(ours)), token_ids[1:]]).abs().max().nan_to_num(torch.inf)
    return Result("matches" if distance <= TOLERANCE else "wrong", f"{distance:.1e}")


def _crash(error: Exception) -> Result:
    where = traceback.extract_tb(error.__traceback__)[-1]
    return Result("crashed", f"{_first_line(error)} (in {where.name})")


def make_model(model_type: str, folder: Path) -> Any:
    config = tiny_config(model_type)
    auto: Any = transformers.AutoModelForCausalLM
    if model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        auto = transformers.AutoModelForMultimodalLM
    with torch.device("meta"):
        if (size := auto.from_config(copy.deepcopy(config)).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.is_floating_point():  # many start as constants, which hide faults
            parameter.data += torch.randn_like(parameter) * 0.05
    _logprobs(model, list(range(3, 3 + max(_PROMPT_LENGTHS))))
    model.save_pretrained(folder)
    return model


def _make_adapter(base: Any, folder: Path) -> Any:
    # PEFT refuses the `out_proj` of a Mamba layer, and fails on a router that returns a tuple
    # and on a grouped linear.
    excluded = r".*\.((mixer|mamba)\.out_proj|router|o_a_proj)"
    config = peft.LoraConfig(r=4, target_modules="all-linear", exclude_modules=excluded)
    adapted = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    _logprobs(adapted, [3, 4, 5])
    adapted.save_pretrained(str(folder), save_embedding_layers=False)
    return adapted


def _serve(folder: Path) -> tuple[list[RequestOutput], str]:
    """The answers, and why they are all the base model's if the adapter was refused."""
    prompts = [{"prompt_token_ids": torch.randint(3, 200, (n,)).tolist()} for n in _PROMPT_LENGTHS]
    lora = LoRARequest("adapter", 1, folder / "adapter")
    params = SamplingParams(
        temperature=0,
        max_tokens=3,
        ignore_eos=True,
        logprobs=0,
        prompt_logprobs=0,
    )
    with LLM(folder / "model", **_SETTINGS) as llm:
        try:
            return llm.generate(
                prompts, params, lora_request=[lora, None, lora], use_tqdm=False
            ), ""
        except AdapterError as error:
            cause = _first_line(error).partition("): ")[2]
            return llm.generate(prompts, params, use_tqdm=False), f"without its adapter: {cause}"


@torch.no_grad()
def _logprobs(model: Any, token_ids: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=torch.tensor([token_ids]), use_cache=False).logits
    return logits[0].log_softmax(-1)


def _distance(output: RequestOutput, reference: Any) -> float:
    """The largest difference in the log-probability of a token of the prompt or the answer."""
    answer = output.outputs[0]
    token_ids = [*output.prompt_token_ids, *answer.token_ids]
    entries = [*(output.prompt_logprobs or ())[1:], *(answer.logprobs or ())]
    pairs = zip(entries, token_ids[1:], strict=True)
    ours = torch.tensor([entry[token].logprob for entry, token in pairs if entry])
    theirs = _logprobs(reference, token_ids[:-1])[range(len(ours)), token_ids[1:]]
    return float((ours - theirs).abs().max().nan_to_num(torch.inf))


def _first_line(error: Exception) -> str:
    return " ".join((str(error) or type(error).__name__).split())[:240]


def _be_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--images", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    names = options.model_types or architectures(with_images=options.images)
    results = {}
    with ProcessPoolExecutor(options.jobs, initializer=_be_quiet) as pool:
        checked = pool.map(check_images if options.images else check, names)
        for name, result in zip(names, checked, strict=True):
            results[name] = result
            print(f"{name:32} {result.verdict:8} {result.detail}", flush=True)
    counts = Counter(result.verdict for result in results.values())
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()
