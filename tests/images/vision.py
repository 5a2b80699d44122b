"""Photos, chats with them, and PEFT on the whole model as the oracle."""

import base64
import dataclasses
import io

import numpy as np
import torch
from PIL import Image

from tests.models import Oracle, ours, reported, scored

FAMILIES = [
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "gemma3",
    "gemma4",
    "gemma4-e2b",
    "mistral3",
    "llava",
]
SETTINGS = {"device": "cpu", "compile": False, "max_model_len": 1024, "max_num_batched_tokens": 100}
SETTINGS |= {"kv_cache_memory_bytes": 2**24, "max_loras": 4, "max_lora_rank": 64}


def photo(seed, width=200, height=150):
    coarse = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def user(*content):
    """A message of texts and images, as transformers spells it."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in content
    ]
    return {"role": "user", "content": parts}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


class VisionOracle(Oracle):
    """It is given a chat as a trainer would give it: through the processor's own template."""

    def __init__(self, whole, processor, dtype=torch.float32, device="cpu"):
        super().__init__(whole, device=device)
        self.base.to(dtype)
        self.processor = processor

    def inputs(self, chat):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(chat, add_generation_prompt=True, **options)

    @torch.no_grad()
    def table(self, chat, answer, lora):
        """Row p holds the distribution of token p + 1."""
        inputs = self.inputs(chat)
        shape = inputs["input_ids"].shape
        later = torch.tensor([answer], dtype=torch.int64)
        for name in [name for name, value in inputs.items() if value.shape == shape]:
            filler = later if name == "input_ids" else torch.full_like(later, "mask" in name)
            inputs[name] = torch.cat([inputs[name], filler], dim=1)
        inputs = inputs.to(self.base.device, self.base.dtype)
        with self.adapted(lora) as model:
            return model(**inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()

    def expected(self, chat, output, lora):
        rows, tokens, _ = zip(*reported(output), strict=True)
        return self.table(chat, output.outputs[0].token_ids[:-1], lora)[rows, tokens]

    def assert_sees(self, chat, output):
        """The prompt's tokens are the processor's, and the numbers are within 2e-3 of PEFT's."""
        assert output.prompt_token_ids == self.inputs(chat)["input_ids"][0].tolist()
        expected = self.expected(chat, output, output.lora_request)
        torch.testing.assert_close(ours(output), expected, atol=2e-3, rtol=0)


CHATS = [
    [user("Look at this: ", photo(1), " and then at this one, " * 3, photo(2, 90, 220), "Well?")],
    [user(photo(1), "What is it?"), assistant("A blur."), user("And this?", photo(3, 64, 64))],
    [user(photo(4, 300, 120))],
]
"""Several images in a message, and across turns. Chunks of 100 tokens end inside some."""


def ask(llm, chats, loras=None, params=None):
    return llm.chat(chats, params or scored(), lora_request=loras, use_tqdm=False)


def unscored(max_tokens=4):
    """Parameters with which a prompt may come from the prefix cache."""
    return dataclasses.replace(scored(max_tokens), prompt_logprobs=None)


def num_encoded(llm):
    return llm.llm_engine.core.stats().images_encoded_total
