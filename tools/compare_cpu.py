"""Time the engine against transformers + PEFT on the CPU, in turns within one run.

python -m tools.compare_cpu
"""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import peft
import torch
import transformers

from compiled_lora import LLM, LoRARequest
from tools.workloads import Job, random_prompt, seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples"
ADAPTERS = [LoRARequest(name, i, EXAMPLES / name) for i, name in enumerate(("pirate", "json"), 1)]
PROMPT, ANSWER, REPEATS = 64, 32, 3


def peft_seconds(model: peft.PeftModel, jobs: list[Job]) -> float:
    prompts = torch.tensor([job.prompt for job in jobs])
    start = time.perf_counter()
    tokens = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        adapter_names=[job.adapter_name for job in jobs],
        do_sample=False,
        min_new_tokens=ANSWER,
        max_new_tokens=ANSWER,
    )
    assert tokens.shape[1] == PROMPT + ANSWER
    return time.perf_counter() - start


def main() -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, ADAPTERS[0].lora_path, ADAPTERS[0].lora_name)
    model.load_adapter(ADAPTERS[1].lora_path, ADAPTERS[1].lora_name)
    llm, rng = LLM(MODEL, device="cpu", enable_prefix_caching=False), random.Random(0)
    engines: dict[str, Callable[[list[Job]], float]] = {
        "compiled_lora": functools.partial(seconds, llm),
        "transformers + PEFT": functools.partial(peft_seconds, model.eval()),
    }
    for size in (1, 8):
        adapters = itertools.islice(itertools.cycle(ADAPTERS), size)
        jobs = [Job(random_prompt(rng, PROMPT), ANSWER, adapter) for adapter in adapters]
        # The first round warms both up.
        _, *rounds = ([run(jobs) for run in engines.values()] for _ in range(1 + REPEATS))
        for name, times in zip(engines, zip(*rounds, strict=True), strict=True):
            print(f"b{size} {name:20} {size * ANSWER / statistics.median(times):7.1f} tokens/s")


if __name__ == "__main__":
    main()
