"""What becomes of vLLM's flags, settings and fields that we do not implement."""

_ANY_VALUE = {"user", "metadata", "store", "service_tier", "safety_identifier"}
_ANY_VALUE |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_IDLE_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "include_obfuscation": [False],
    "parallel_tool_calls": [True, False],
    "modalities": [["text"]],
    "suffix": [""],
    "use_beam_search": [False],
}


def accepts_field(name: str, value: object) -> bool:
    """Whether a request's field that we lack may be passed over, with this value."""
    return value is None or name in _ANY_VALUE or value in _IDLE_VALUES.get(name, ())
