"""Divides the free memory between the KV cache and the adapter pool."""

import dataclasses
import gc
import logging
from collections.abc import Sequence

import torch

from ..adapters.store.packing import packed_size
from ..api.config import EngineConfig
from ..errors import ConfigError
from ..kv_cache.storage import page_bytes
from ..model.decoder import Decoder
from ..ops.layout import TILE_RANK
from ..scheduler.limits import Limits
from ..utils.host_memory import available_memory, gib

logger = logging.getLogger(__name__)

_GPU_FRACTION = 0.9
_RAM_FRACTION = 0.25
_POOL_FRACTION = 0.2
_MAX_PAGES = 2**24
"""Slots are numbered with 32 bits."""
_GRAPH_BYTES = 2**29
"""For the driver's own copies of the CUDA graphs."""


def plan_memory(
    config: EngineConfig, decoders: Sequence[Decoder], limits: Limits, activation_bytes: int
) -> Limits:
    """The limits, with the KV cache and the pool sized. The first decoder takes the adapters."""
    target = decoders[0]
    budget = _budget(config, decoders, activation_bytes)
    pool_size = _pool_size(config, target, budget)
    pool_bytes = pool_size * target.dtype.itemsize
    kv_bytes = config.kv_cache_memory_bytes
    if kv_bytes is None:
        kv_bytes = budget - pool_bytes
    else:
        _check_room(config, target.device, kv_bytes, pool_bytes, budget)

    bytes_per_page = sum(page_bytes(each.kv_cache_groups, each.dtype) for each in decoders)
    num_pages = min(max(kv_bytes // bytes_per_page - 1, 0), _MAX_PAGES)  # less page 0, for padding
    num_tokens = num_pages * limits.page_size
    if num_tokens < (config.max_model_len or 1):
        raise ConfigError(
            f"a KV cache of {gib(kv_bytes)} holds {num_tokens} tokens, and one request may need "
            f"{limits.max_model_len}: {_how_to_hold_more(config, num_tokens)}"
        )
    if num_tokens < limits.max_model_len:
        logger.warning("max_model_len is %d, since the KV cache holds no more tokens", num_tokens)
    logger.info("KV cache: %d tokens; adapter pool: %s", num_tokens, gib(pool_bytes))
    return dataclasses.replace(
        limits,
        num_pages=num_pages,
        max_model_len=min(limits.max_model_len, num_tokens),
        pool=dataclasses.replace(limits.pool, size=pool_size),
    )


def _budget(config: EngineConfig, decoders: Sequence[Decoder], activation_bytes: int) -> int:
    """The bytes that the KV cache and the pool may take together."""
    fraction = config.gpu_memory_utilization
    device = decoders[0].device
    if device.type == "cpu":
        return int(_ram_per_rank(config) * (_RAM_FRACTION if fraction is None else fraction))
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    storages = [p.untyped_storage() for decoder in decoders for p in decoder.model.parameters()]
    weight_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    allowed = int(total * (_GPU_FRACTION if fraction is None else fraction)) - weight_bytes
    # The graphs' own pool holds a second set of activations.
    graph_bytes = activation_bytes + _GRAPH_BYTES if config.compile and config.cuda_graphs else 0
    return min(allowed, free) - activation_bytes - graph_bytes


def _ram_per_rank(config: EngineConfig) -> int:
    return available_memory() // config.tensor_parallel_size


def _pool_size(config: EngineConfig, decoder: Decoder, budget: int) -> int:
    """In elements: what the settings ask for, or else a part of the budget."""
    if not config.enable_lora:
        return 0
    one_adapter = packed_size(decoder.lora_sites, decoder.spec.embedding, config.max_lora_rank or 1)
    if config.max_loras and config.max_lora_rank:
        return config.max_loras * one_adapter
    num_bytes = min(int(budget * _POOL_FRACTION), budget - (config.kv_cache_memory_bytes or 0))
    return max(num_bytes // decoder.dtype.itemsize // TILE_RANK * TILE_RANK, one_adapter)


def _check_room(
    config: EngineConfig, device: torch.device, kv_bytes: int, pool_bytes: int, budget: int
) -> None:
    """Refuse sizes that do not fit. On the CPU, they may go past the default fraction."""
    on_gpu = device.type == "cuda"
    room = budget if on_gpu else _ram_per_rank(config)
    if kv_bytes + pool_bytes > room:
        advice = "lower them or raise gpu_memory_utilization" if on_gpu else "lower them"
        raise ConfigError(
            f"kv_cache_memory_bytes ({gib(kv_bytes)}) and the adapter pool ({gib(pool_bytes)}) "
            f"exceed the {gib(room)} left after the weights: {advice}",
            "kv_cache_memory_bytes",
        )


def _how_to_hold_more(config: EngineConfig, num_tokens: int) -> str:
    advice = "raise gpu_memory_utilization, or lower max_loras or max_lora_rank"
    if config.kv_cache_memory_bytes:
        advice = "raise kv_cache_memory_bytes"
    return f"lower max_model_len, or {advice}" if num_tokens else advice
