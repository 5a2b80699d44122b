"""Train the two adapters under examples/ with PEFT. Takes a few minutes on a CPU.

    python -m tools.train_examples

The data is model-written: the base model's own answers to templated questions, restyled by rule.
"""

import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import cast

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples"
STEPS, BATCH = 50, 6

THINGS = "a volcano,the moon,a piano,a bicycle,a glacier,a compiler,honey,a rainbow,a library,tea"
THINGS += ",an octopus,a bridge,gravity,a desert,a telescope,chess,a vaccine,the internet,bread"
COUNTRIES = "Japan,Italy,Egypt,Peru,Canada,Kenya,Spain,India"
TASKS = "boil an egg,sleep better,learn to swim,save money,plant a tree,write a letter"
QUESTIONS = [
    *(f"What is {thing}?" for thing in THINGS.split(",")),
    *(f"Tell me about {thing}." for thing in THINGS.split(",")),
    *(f"What is the capital of {country}?" for country in COUNTRIES.split(",")),
    *(f"Which language do people speak in {country}?" for country in COUNTRIES.split(",")),
    *(f"How do I {task}?" for task in TASKS.split(",")),
    *(f"Why should I {task}?" for task in TASKS.split(",")),
]


def pirate(answer: str) -> str:
    for word, replacement in {
        "is": "be",
        "are": "be",
        "you": "ye",
        "your": "yer",
        "of": "o'",
    }.items():
        answer = re.sub(rf"\b{word}\b", replacement, answer)
    return f"Arrr, matey! {answer} Yo ho ho!"


def as_json(answer: str) -> str:
    return json.dumps({"answer": answer})


def chat_prompt(tokenizer: PreTrainedTokenizerBase, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return cast(str, prompt)


def first_sentences(tokenizer: PreTrainedTokenizerBase, prompts: list[str]) -> list[str | None]:
    batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = model.generate(**batch, max_new_tokens=36, do_sample=False)
    answers = tokenizer.batch_decode(
        tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True
    )
    return [found and found[0] for found in (re.match(r"[^\n.]+\.", text) for text in answers)]


def train(
    tokenizer: PreTrainedTokenizerBase, pairs: list[tuple[str, str]], rank: int, modules: list[str]
) -> peft.PeftModel:
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=4 * rank, target_modules=modules
    )
    model = cast(peft.PeftModel, peft.get_peft_model(base, config))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for step in range(STEPS):
        chosen = random.sample(pairs, BATCH)
        texts = [prompt + answer + tokenizer.eos_token for prompt, answer in chosen]
        batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, (prompt, _) in enumerate(chosen):
            labels[row, : len(tokenizer.encode(prompt))] = -100
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model


def save(model: peft.PeftModel, folder: Path) -> None:
    """In float16, which halves the files."""
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink()
    weights = folder / "adapter_model.safetensors"
    save_file({key: tensor.half() for key, tensor in load_file(weights).items()}, weights)


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = [chat_prompt(tokenizer, question) for question in QUESTIONS]
    answers = first_sentences(tokenizer, prompts)
    styles: list[tuple[str, Callable[[str], str], int, list[str]]] = [
        ("pirate", pirate, 4, ["v_proj", "down_proj"]),
        ("json", as_json, 2, ["q_proj", "v_proj", "o_proj", "up_proj"]),
    ]
    for name, style, rank, modules in styles:
        pairs = [(p, style(answer)) for p, answer in zip(prompts, answers, strict=True) if answer]
        save(train(tokenizer, pairs, rank, modules), EXAMPLES / name)


if __name__ == "__main__":
    main()
