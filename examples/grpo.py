"""Train SmolLM2 with TRL's GRPOTrainer on a CPU, generating from the trainer's live weights.

    pip install '.[examples]'
    python examples/grpo.py

The model learns to name a capital city and say little else. Each step's rollouts come from
compiled_lora, which copies the adapter out of the trainer's model: nothing is saved or merged.
The questions are model-written.
"""

import argparse
import statistics
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from compiled_lora import LLM, LoRARequest, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 16
CAPITALS = {
    "Austria": "Vienna",
    "China": "Beijing",
    "Egypt": "Cairo",
    "France": "Paris",
    "Germany": "Berlin",
    "Greece": "Athens",
    "Ireland": "Dublin",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Poland": "Warsaw",
    "Portugal": "Lisbon",
    "Russia": "Moscow",
    "Spain": "Madrid",
}


def questions() -> Dataset:
    rows = []
    for country, capital in CAPITALS.items():
        prompt = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"What is the capital of {country}?"},
        ]
        rows.append({"prompt": prompt, "capital": capital})
    return Dataset.from_list(rows)


def right_and_brief(
    completions: list[list[dict[str, str]]],
    completion_ids: list[list[int]],
    capital: list[str],
    **_: object,
) -> list[float]:
    """0 for an answer without the city. With it, the nearer to 1 the shorter it is."""
    return [
        (city in reply["content"]) * (1 - len(token_ids) / (MAX_TOKENS + 1))
        for (reply,), token_ids, city in zip(completions, completion_ids, capital, strict=True)
    ]


def roll_out(llm: LLM, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
    """Answer each prompt once, with the adapter as it is now. TRL has repeated the prompts."""
    policy = LoRARequest.from_peft("policy", 1, trainer.model, load_inplace=True)
    params = SamplingParams(max_tokens=MAX_TOKENS, logprobs=0)
    outputs = llm.chat(prompts, params, lora_request=policy, use_tqdm=False)
    answers = [output.outputs[0] for output in outputs]
    return {
        "prompt_ids": [output.prompt_token_ids for output in outputs],
        "completion_ids": [answer.token_ids for answer in answers],
        "logprobs": [
            [top[token].logprob for token, top in zip(each.token_ids, each.logprobs, strict=True)]
            for each in answers
        ],
    }


def make_trainer(llm: LLM, model: str, num_steps: int, output_dir: str) -> GRPOTrainer:
    config = GRPOConfig(
        output_dir=output_dir,
        max_steps=num_steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=MAX_TOKENS,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    return GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(model),
        args=config,
        train_dataset=questions(),
        reward_funcs=right_and_brief,
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"),
        rollout_func=lambda prompts, trainer: roll_out(llm, prompts, trainer),
    )


def start_engine(model: str) -> LLM:
    """In the trainer's dtype, with little memory, and eager: the run is too short to compile."""
    return LLM(
        model,
        device="cpu",
        dtype="float32",
        compile=False,
        max_model_len=128,
        kv_cache_memory_bytes=2**28,
    )


def train(model: str = MODEL, num_steps: int = 24) -> list[float]:
    """Returns each step's mean reward."""
    with start_engine(model) as llm, tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(llm, model, num_steps, output_dir)
        trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    rewards = train(options.model, options.steps)
    print("Mean reward at each step:", " ".join(f"{reward:.2f}" for reward in rewards))
    first, last = statistics.mean(rewards[:4]), statistics.mean(rewards[-4:])
    print(f"From {first:.2f} in the first four steps to {last:.2f} in the last four.")


if __name__ == "__main__":
    main()
