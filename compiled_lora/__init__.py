"""Serve many LoRA adapters on one language model, compiled into its GEMMs."""

from typing import TYPE_CHECKING

from .errors import AdapterError, RankError
from .outputs import CompletionOutput, Logprob, RequestOutput
from .quick_start import importing_the_engine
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
    "RankError",
    "RequestOutput",
    "SamplingParams",
]


def __getattr__(name: str) -> object:
    # LLM needs torch, which takes seconds to import; `--help` must not wait for it.
    if name == "LLM":
        with importing_the_engine():
            from .llm import LLM
        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
