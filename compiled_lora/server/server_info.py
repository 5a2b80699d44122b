"""Describes a running engine for /server_info, in the tree of vLLM's config that trainers read."""

from typing import TYPE_CHECKING

from .config import ServingConfig
from .messages import EngineInfo

if TYPE_CHECKING:
    from ..engine.core import EngineCore


def describe_engine(core: "EngineCore", serving: ServingConfig) -> EngineInfo:
    """Each field is chosen by name, so that no key, URL or override that is given can show."""
    from ..ops.layout import TILE_RANK  # the engine's start must be the first to import torch

    config = core.config
    limits = core.limits
    lora_config = {
        "max_lora_rank": limits.pool.max_request_tiles * TILE_RANK,
        "max_loras": limits.max_step_adapters,
        "max_cpu_loras": config.max_cpu_loras,
    }
    return {
        "model_config": {
            "model": config.model,
            "served_model_name": serving.model_names[0],
            "dtype": str(core.executor.runner.decoder.dtype),
            "quantization": core.quantization,
            "max_model_len": limits.max_model_len,
            "max_logprobs": serving.protocol.max_logprobs,
            "logprobs_mode": config.logprobs_mode,
            "enable_sleep_mode": config.enable_sleep_mode,
            "batch_invariant": config.batch_invariant,
            "seed": config.seed,
        },
        "cache_config": {
            "block_size": limits.page_size,
            "num_gpu_blocks": limits.pages_per_group,
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": config.enable_prefix_caching,
        },
        "parallel_config": {
            "tensor_parallel_size": config.tensor_parallel_size,
            "pipeline_parallel_size": 1,
            "data_parallel_size": 1,
            "world_size": config.tensor_parallel_size,
        },
        "scheduler_config": {
            "max_num_seqs": limits.max_num_seqs,
            "max_num_batched_tokens": limits.max_num_batched_tokens,
        },
        "lora_config": lora_config if config.enable_lora else None,
    }
