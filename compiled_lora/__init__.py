"""Serve many LoRA adapters on one language model, compiled into its GEMMs."""

from .api.lora_request import LoRAMix, LoRARequest
from .api.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
)
from .api.sampling_params import RepetitionDetectionParams, SamplingParams
from .api.structured_outputs import StructuredOutputsParams
from .async_llm import AsyncLLM
from .errors import AdapterError, ConfigError, RankError, RequestError, UnsupportedModelError
from .llm import LLM

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "AdapterError",
    "AsyncLLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "LoRAMix",
    "LoRARequest",
    "Logprob",
    "RankError",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "UnsupportedModelError",
    "__version__",
]
