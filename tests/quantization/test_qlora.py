"""A real QLoRA adapter, trained with bitsandbytes, against the model that it was trained on."""

from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from compiled_lora import LLM, LoRARequest
from tests.models import downloaded, ours, reported, scored

pytest.importorskip("bitsandbytes")

pytestmark = pytest.mark.long

QUESTION = [{"role": "user", "content": "Where does the lighthouse keeper live?"}]
ANSWER = "On Gull Rock, with nine goats."  # model-written
NUM_STEPS = 6


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        downloaded(), quantization_config=nf4, dtype=torch.float32, device_map="cpu"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded())
    for each in (base, tokenizer):
        each.save_pretrained(folder / "base")

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(ANSWER)
    input_ids = torch.tensor([prompt + answer])
    labels = torch.tensor([[-100] * len(prompt) + answer])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(NUM_STEPS):
        model(input_ids=input_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "adapter")
    # It has no dropout, and stays in training mode. Out of that, bitsandbytes repacks its weights
    # on some CPUs, for a kernel that multiplies in bfloat16.
    return SimpleNamespace(
        model=model,
        saved_base=folder / "base",
        lora=LoRARequest("qlora", 1, folder / "adapter"),
        answer=answer,
    )


def serve(trained, model, **settings):
    """The engine's answer, and the largest difference of a log-probability from the trainer's."""
    with LLM(model, device="cpu", compile=False, kv_cache_memory_bytes=2**25, **settings) as llm:
        params = scored(len(trained.answer))
        (output,) = llm.chat(QUESTION, params, lora_request=trained.lora, use_tqdm=False)
    answer = output.outputs[0].token_ids
    with torch.no_grad():
        logits = trained.model(input_ids=torch.tensor([output.prompt_token_ids + answer])).logits
    rows, tokens, _ = zip(*reported(output), strict=True)
    return answer, (ours(output) - logits[0].log_softmax(-1)[rows, tokens]).abs().max()


@pytest.mark.parametrize("base", ["quantised at load", "saved in 4 bits"])
def test_it_matches_the_model_that_it_was_trained_on(trained, base):
    if base == "saved in 4 bits":
        answer, difference = serve(trained, trained.saved_base)
    else:
        answer, difference = serve(trained, downloaded(), quantization="bitsandbytes")
    assert answer == trained.answer
    assert difference < 2e-3


def test_it_does_not_match_on_the_unquantised_base(trained):
    _, difference = serve(trained, downloaded())
    assert difference > 0.5
