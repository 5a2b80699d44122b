"""Divides the free memory between the KV cache and the adapter pool."""

import dataclasses
import gc
import logging
from collections.abc import Sequence

import torch

from ..adapters.packing import packed_size
from ..config import EngineConfig
from ..host import available_memory, gib
from ..model.decoder import Decoder
from ..step import Limits

logger = logging.getLogger(__name__)

_POOL_SHARE = 0.2
_MAX_PAGES = 2**24
"""Slots are numbered with 32 bits."""
_GRAPH_BYTES = 2**29
"""For the driver's own copies of the CUDA graphs."""


def free_bytes(config: EngineConfig, decoders: Sequence[Decoder], step_bytes: int) -> int:
    """What may be spent. `step_bytes` is the most that a step needs for its activations."""
    share, device = config.gpu_memory_utilization, decoders[0].device
    if device.type == "cpu":
        return int(_own_ram(config) * (0.25 if share is None else share))
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    storages = [w.untyped_storage() for d in decoders for w in d.model.parameters()]
    weights = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    allowed = min(int(total * (0.9 if share is None else share)) - weights, free)
    # The graphs' pool holds a second set of activations.
    graphs = step_bytes + _GRAPH_BYTES if config.compile and config.cuda_graphs else 0
    return allowed - step_bytes - graphs


def _own_ram(config: EngineConfig) -> int:
    return available_memory() // config.tensor_parallel_size


def size_pools(
    config: EngineConfig, decoders: Sequence[Decoder], limits: Limits, free: int
) -> Limits:
    """The first decoder takes the adapters. All have as many pages."""
    decoder, page_bytes = decoders[0], sum(each.page_bytes for each in decoders)
    itemsize, kv_bytes = decoder.dtype.itemsize, config.kv_cache_memory_bytes
    is_gpu = decoder.device.type == "cuda"
    if not config.enable_lora:
        pool_size = 0
    elif config.max_loras and config.max_lora_rank:
        pool_size = config.max_loras * packed_size(decoder.targets.sites, config.max_lora_rank)
    else:
        least = packed_size(decoder.targets.sites, config.max_lora_rank or 1)
        pool_size = max(int(free * _POOL_SHARE) // itemsize // 16 * 16, least)
        if kv_bytes is not None:
            pool_size = max(min(pool_size, (free - kv_bytes) // itemsize // 16 * 16), least)
    if kv_bytes is None:
        kv_bytes = free - pool_size * itemsize
    elif kv_bytes + pool_size * itemsize > (most := free if is_gpu else _own_ram(config)):
        raise ValueError(
            f"kv_cache_memory_bytes ({gib(kv_bytes)}) and the adapter pool "
            f"({gib(pool_size * itemsize)}) exceed the {gib(most)} left after the weights: "
            f"lower them{' or raise gpu_memory_utilization' * is_gpu}"
        )

    # One page takes padding's writes.
    pages = min(max(kv_bytes // page_bytes - 1, 0), _MAX_PAGES)
    room = pages * limits.page_size
    if room < (config.max_model_len or 1):
        advice = (
            "raise kv_cache_memory_bytes"
            if config.kv_cache_memory_bytes
            else "raise gpu_memory_utilization, or lower max_loras or max_lora_rank"
        )
        advice = f"lower max_model_len, or {advice}" if room else advice
        raise ValueError(
            f"a KV cache of {gib(kv_bytes)} holds {room} tokens, and one request may need "
            f"{limits.sequence_tokens}: {advice}"
        )
    if room < limits.sequence_tokens:
        logger.warning("max_model_len is %d, since the KV cache holds no more tokens", room)
    logger.info("KV cache: %d tokens; adapter pool: %s", room, gib(pool_size * itemsize))
    longest = min(limits.sequence_tokens, room)
    return dataclasses.replace(limits, pages=pages, pool_size=pool_size, sequence_tokens=longest)
