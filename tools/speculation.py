"""Measure speculation on real models, with an adapter on: acceptance, and tokens a second.

python -m tools.speculation
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from compiled_lora import LLM, LoRARequest, SamplingParams

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PIRATE = LoRARequest("pirate", 1, Path(__file__).parents[1] / "examples" / "pirate")
PASSAGES = (
    "The lighthouse keeper climbed the ninety steps each evening, trimmed the wick, wound the "
    "clockwork and wrote the weather in a green book that nobody else had ever read.",
    "Before the market opened, the baker's daughter carried twelve loaves across the square, past "
    "the dry fountain, and left the smallest one on the doctor's window sill.",
    "A slow train leaves the valley at noon, stops at four villages and a disused quarry, and "
    "reaches the coast just as the fishing boats are coming home.",
)
COPYING = [f"Repeat this sentence exactly: {passage}" for passage in PASSAGES]
QUESTIONS = ["Why is the sky blue?", "How do I boil an egg?", "What does a compiler do?"]
ANSWER, REPEATS = 40, 3


def random_adapter(folder: Path) -> LoRARequest:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(LARGE, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    model.save_pretrained(str(folder))
    return LoRARequest("random", 1, folder)


def tokens_a_second(llm: LLM, questions: list[str], lora: LoRARequest) -> float:
    """One request at a time, its prompt included."""
    params, tokens = SamplingParams(temperature=0, max_tokens=ANSWER), 0
    start = time.perf_counter()
    for question in questions:
        chat = [{"role": "user", "content": question}]
        (output,) = llm.chat(chat, params, lora_request=lora, use_tqdm=False)
        tokens += len(output.outputs[0].token_ids)
    return tokens / (time.perf_counter() - start)


def compare(target: str, lora: LoRARequest, questions: list[str], **method: Any) -> None:
    config = {"num_speculative_tokens": 4, **method}
    settings = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 2**28}
    settings |= {"max_loras": 1, "max_lora_rank": 16}
    engines = {
        name: LLM(target, speculative_config=own, **settings)
        for name, own in {"off": None, "fixed": config | {"adaptive": False}, "on": config}.items()
    }
    rounds = [
        [tokens_a_second(e, questions, lora) for e in engines.values()] for _ in range(REPEATS)
    ]
    for (name, llm), speeds in zip(engines.items(), zip(*rounds, strict=True), strict=True):
        counts = llm.speculation_stats.get(lora.lora_name)
        accepted = f"{counts.rate:.0%} of {counts.num_draft_tokens} accepted" if counts else ""
        print(
            f"{method['method']:12} {name:6} {statistics.median(speeds):7.1f} tokens/s {accepted}"
        )
        llm.close()


def main() -> None:
    compare(SMALL, PIRATE, COPYING, method="ngram", prompt_lookup_min=2, prompt_lookup_max=4)
    with tempfile.TemporaryDirectory() as folder:
        compare(LARGE, random_adapter(Path(folder)), QUESTIONS, method="draft_model", model=SMALL)


if __name__ == "__main__":
    main()
