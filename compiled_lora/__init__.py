"""Serve many LoRA adapters on one language model, compiled into its GEMMs."""

from .errors import AdapterError, RankError
from .llm import LLM
from .outputs import CompletionOutput, Logprob, RequestOutput
from .request import LoRAMix, LoRARequest, SamplingParams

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
