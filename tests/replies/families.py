"""The families whose replies we parse: their real chat templates, and one vocabulary for all."""

import importlib.metadata

from tests.tiny_tokenizers import byte_level

# As in the real vocabularies, where Qwen's tags are tokens but not special ones.
PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_MARKERS = [
    *("<|python_tag|>", "<|eom_id|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>"),
]
FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think", "qwen3_5_nothink"),
    *("llama3_1", "llama3_2", "gemma4", "gemma4_v10", "gptoss", "smollm3"),
    *("mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5"),
]


def real_template(name):
    """One of those that TRL ships."""
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text()


def tokenizer_with_markers():
    tokenizer = byte_level()
    tokenizer.add_tokens(PLAIN_MARKERS)
    tokenizer.add_tokens(SPECIAL_MARKERS, special_tokens=True)
    return tokenizer


def function(name, strict=None, **properties):
    """A tool in the form of chat completions, with every parameter required."""
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    fields = {"name": name, "description": f"Runs {name}.", "parameters": schema}
    return {"type": "function", "function": fields | ({"strict": True} if strict else {})}
