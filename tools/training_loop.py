"""Time what a trainer asks of the engine on a GPU: replacing an adapter, sleeping and waking.

    python -m tools.training_loop llama-8b [--rank 16] [--updates 200] [--json FILE]

The trainer's model is PEFT's, with real LoRA tensors on the engine's GPU and a base with no values.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import peft
import torch
import transformers

from compiled_lora import LLM, LoRARequest, SamplingParams
from tools.shapes import SHAPES
from tools.workloads import SETTINGS, Workspace

Figures: TypeAlias = Iterator[tuple[str, float]]

_ID = 1
_PROMPT = {"prompt_token_ids": list(range(100, 164))}
_NUM_WARM_UPS = 3
_NUM_SLEEPS = 4


def trainers_model(space: Workspace, rank: int, device: torch.device) -> peft.PeftModel:
    """LoRA on every linear, in float32."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(space.model)
        base = transformers.AutoModelForCausalLM.from_config(config)
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(base, lora)
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            values = torch.randn(module.weight.shape, device=device) / 100
            module.weight = torch.nn.Parameter(values)
    return model


def replacements(llm: LLM, model: peft.PeftModel, num_updates: int) -> Figures:
    """Milliseconds from making the request: until the pool has it, and until a first token."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    config = model.peft_config["default"]
    ways = {
        "from_peft": lambda: LoRARequest.from_peft("policy", _ID, model, load_inplace=True),
        "from_tensors": lambda: LoRARequest.from_tensors("policy", _ID, trained, config, True),
    }

    def train() -> None:
        """Equal weights would not be replaced."""
        next(iter(trained.values())).data.normal_(std=0.01)

    for dtype, (way, request) in itertools.product((torch.float32, torch.bfloat16), ways.items()):
        for parameter in trained.values():
            parameter.data = parameter.data.to(dtype)
        name = f"{way} {str(dtype).removeprefix('torch.')}"
        for goal, reach in (("the pool", _to_pool), ("a token", _to_token)):
            times = []
            for _ in range(_NUM_WARM_UPS + num_updates):
                train()
                times.append(_milliseconds(lambda: reach(llm, request())))  # noqa: B023
            yield from _summary(f"{name}, to {goal}", times[_NUM_WARM_UPS:])
    unchanged = _loaded(llm, ways["from_peft"]())
    times = [_milliseconds(lambda: _to_token(llm, unchanged)) for _ in range(num_updates)]
    yield from _summary("no replacement, to a token", times)


def sleeps(llm: LLM, model: peft.PeftModel, free_before: int) -> Figures:
    """`free_before` is the device's free memory before the engine started."""

    def held() -> int:
        return free_before - _free_bytes()

    def answers() -> list[Any]:
        params = SamplingParams(temperature=0, max_tokens=32, logprobs=0, ignore_eos=True)
        outputs = llm.generate([_PROMPT] * 2, params, lora_request=[policy, None], use_tqdm=False)
        return [output.outputs[0].logprobs for output in outputs]

    policy = LoRARequest.from_peft("policy", _ID, model)
    yield "first load of all ms", _milliseconds(lambda: llm.llm_engine.add_lora(policy))
    expected = answers()
    compiled = llm.compile_stats.pieces_compiled
    awake = held()
    yield "held awake GiB", awake / 2**30
    for index in range(1, _NUM_SLEEPS + 1):
        yield f"sleep {index} s", _milliseconds(llm.sleep) / 1e3
        yield f"held in sleep {index} GiB", held() / 2**30
        yield f"freed in sleep {index} %", 100 * (1 - held() / awake)
        yield f"wake_up {index} s", _milliseconds(llm.wake_up) / 1e3
        yield f"same answers after {index}", float(answers() == expected)
    yield "pieces compiled since", llm.compile_stats.pieces_compiled - compiled


def _loaded(llm: LLM, request: LoRARequest) -> LoRARequest:
    """A request for the weights that this one has now, which reads nothing."""
    llm.llm_engine.add_lora(request)
    return LoRARequest(request.lora_name, request.lora_int_id, request.lora_path)


def _to_pool(llm: LLM, request: LoRARequest) -> None:
    """Load an adapter, and upload it as the step of its first request would."""
    core = llm.llm_engine.core
    (lease,) = core.adapters.acquire([_loaded(llm, request)])
    core.adapters.sync()
    pool = core.adapters.pool
    is_placed = pool.acquire(lease.mix)
    uploads = pool.take_uploads()
    assert is_placed
    assert len(uploads) == 1
    core.executor.runner.pool.upload(uploads)
    core.executor.finish_uploads()
    pool.release(lease.mix)
    core.adapters.release(lease)


def _to_token(llm: LLM, request: LoRARequest) -> None:
    params = SamplingParams(temperature=0, max_tokens=1)
    llm.generate(_PROMPT, params, lora_request=request, use_tqdm=False)


def _milliseconds(work: Callable[[], object]) -> float:
    """From an idle device to an idle device."""
    _synchronize()
    start = time.perf_counter()
    work()
    _synchronize()
    return 1e3 * (time.perf_counter() - start)


def _summary(name: str, times: Sequence[float]) -> Figures:
    yield f"{name}, median ms", statistics.median(times)
    yield f"{name}, worst ms", max(times)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _free_bytes() -> int:
    _synchronize()
    return torch.cuda.mem_get_info()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--updates", type=int, default=200, help="For each figure.")
    parser.add_argument("--settings", type=json.loads, default={}, help="The engine's, as JSON.")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    results: dict[str, Any] = {"device": torch.cuda.get_device_name()}
    with tempfile.TemporaryDirectory() as folder:
        space = Workspace(options.shape, Path(folder))
        model = trainers_model(space, options.rank, torch.device("cuda"))
        torch.cuda.empty_cache()
        free_before = _free_bytes()
        with LLM(space.model, **SETTINGS | {"enable_sleep_mode": True} | options.settings) as llm:
            # Sleep goes first, while the trainer's tensors are those that `free_before` left out.
            figures = sleeps(llm, model, free_before), replacements(llm, model, options.updates)
            for name, value in itertools.chain(*figures):
                results[name] = value
                print(f"{name:50} {value:10.3f}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
