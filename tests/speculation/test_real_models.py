"""Real acceptance, with an adapter on."""

import pytest

from compiled_lora import LLM, LoRARequest, SamplingParams
from tests.models import REAL_MODEL, make_adapter
from tests.test_real_model import LORAS

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE = (
    "The lighthouse keeper climbed the ninety steps each evening, trimmed the wick, wound the "
    "clockwork and wrote the weather in a green book that nobody else had ever read."
)


def acceptance(model, lora, question, speculative, **settings):
    params, texts = SamplingParams(temperature=0, max_tokens=40), []
    for config in (None, speculative | {"num_speculative_tokens": 4, "adaptive": False}):
        with LLM(model, device="cpu", speculative_config=config, **settings) as llm:
            (output,) = llm.chat([{"role": "user", "content": question}], params, lora_request=lora)
            texts.append(output.outputs[0].text)
            stats = llm.speculation_stats
    assert texts[0] == texts[1]
    return stats[lora.lora_name]


@pytest.mark.long
def test_lookup_on_a_copying_task():
    lookup = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
    question = f"Repeat this sentence exactly: {PASSAGE}"
    counts = acceptance(REAL_MODEL, LORAS[1], question, lookup, compile=False)
    print(counts)
    assert counts.rate > 0.7
    assert counts.num_accepted_tokens > 15


@pytest.mark.slow
def test_a_smaller_sibling_drafts(tmp_path):
    adapter = make_adapter(LARGER, tmp_path, strength=0.01, r=8, target_modules="all-linear")
    draft, question = {"method": "draft_model", "model": REAL_MODEL}, "Why is the sky blue?"
    counts = acceptance(LARGER, LoRARequest("a", 1, adapter), question, draft)
    print(counts)
    assert counts.rate > 0.3
