"""vLLM's names for the ways in which models write tool calls and reasoning."""

from typing import Final

AUTO: Final = "auto"
TOOL_CALL_PARSERS: Final = (
    *(AUTO, "hermes", "qwen3_xml", "qwen3_coder", "llama3_json", "llama4_json"),
    *("gemma4", "mistral", "openai", "granite", "granite4"),
)
REASONING_PARSERS: Final = (AUTO, "qwen3", "deepseek_r1", "gemma4", "mistral", "openai_gptoss")
