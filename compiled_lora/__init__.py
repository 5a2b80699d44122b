"""Serve many LoRA adapters on one language model, compiled into its GEMMs."""

from typing import TYPE_CHECKING

from .errors import AdapterError
from .outputs import CompletionOutput, Logprob, RequestOutput
from .request import LoRAMix, LoRARequest, SamplingParams

if TYPE_CHECKING:
    from .llm import LLM

__all__ = [
    "LLM",
    "AdapterError",
    "CompletionOutput",
    "LoRAMix",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
]


def __getattr__(name: str) -> object:
    # LLM needs torch, which takes seconds to import; `--help` must not wait for it.
    if name == "LLM":
        from .llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
