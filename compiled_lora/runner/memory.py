"""Divides the free memory between the KV cache and the adapter pool."""

import bisect
import dataclasses
import gc
import logging
from collections.abc import Sequence

import torch
from torch import nn

from ..adapters.store.packing import packed_size, packed_tower_size
from ..api.config import EngineConfig
from ..errors import ConfigError
from ..kv_cache.storage import page_bytes, state_slot_bytes
from ..model.binding import quantized_weight_of
from ..model.decoder import Decoder
from ..model.tower_lora import adaptable_shapes
from ..ops.layout import TILE_RANK
from ..sampling.counts import count_bytes
from ..scheduler.limits import Limits
from ..utils.host_memory import available_memory, gib

logger = logging.getLogger(__name__)

_GPU_FRACTION = 0.9
_RAM_FRACTION = 0.25
_POOL_FRACTION = 0.2
_STATE_FRACTION = 2 / 3
"""The most of the KV cache that state slots take from the pages."""
_MAX_PAGES = 2**24
"""Slots are numbered with 32 bits."""
_GRAPH_BYTES = 2**29
"""For the driver's own copies of the CUDA graphs."""


def plan_memory(
    config: EngineConfig,
    decoders: Sequence[Decoder],
    limits: Limits,
    activation_bytes: int,
    image_bytes: int = 0,
) -> Limits:
    """The limits, with the KV cache and the pool sized. The first decoder takes the adapters."""
    target = decoders[0]
    counts_bytes = count_bytes(limits.max_num_seqs, target.spec.vocab_size)
    budget = _budget(config, decoders, activation_bytes, counts_bytes + image_bytes)
    pool_size = _pool_size(config, target, budget)
    pool_bytes = pool_size * target.dtype.itemsize
    kv_bytes = config.kv_cache_memory_bytes
    if kv_bytes is None:
        kv_bytes = budget - pool_bytes
    else:
        _check_room(config, target.device, kv_bytes, pool_bytes, budget)

    num_pages, num_state_slots = _divide_kv_cache(config, decoders, limits, kv_bytes)
    num_tokens = _longest_request(limits, num_pages)
    if num_tokens < (config.max_model_len or 1):
        raise ConfigError(
            f"a KV cache of {gib(kv_bytes)} holds {num_tokens} tokens, and one request may need "
            f"{limits.max_model_len}: {_how_to_hold_more(config, num_tokens)}"
        )
    if num_tokens < limits.max_model_len:
        logger.warning("max_model_len is %d, since the KV cache holds no more tokens", num_tokens)
    limits = dataclasses.replace(limits, num_pages=num_pages, num_state_slots=num_state_slots)
    total_tokens = limits.pages_per_group * limits.page_size
    logger.info("KV cache: %d tokens; adapter pool: %s", total_tokens, gib(pool_bytes))
    if any(limits.windows):
        length = min(limits.max_model_len, num_tokens)
        count = num_pages / limits.paging.pages_needed(length)
        logger.info("windows free their pages, so it holds %.1f requests of %d", count, length)
    if num_state_slots:
        level = logging.WARNING if num_state_slots < limits.max_num_seqs else logging.INFO
        logger.log(level, "the KV cache holds the recurrent state of %d requests", num_state_slots)
    return dataclasses.replace(
        limits,
        num_count_slots=limits.max_num_seqs,
        max_model_len=min(limits.max_model_len, num_tokens),
        pool=dataclasses.replace(limits.pool, size=pool_size),
    )


def _divide_kv_cache(
    config: EngineConfig, decoders: Sequence[Decoder], limits: Limits, kv_bytes: int
) -> tuple[int, int]:
    """How many pages and state slots it holds, besides page 0 and slot 0, which are nobody's."""
    per_page = sum(page_bytes(each.page_layout, each.page_dtype) for each in decoders)
    per_slot = sum(state_slot_bytes(each.kv_cache_specs()) for each in decoders)
    num_slots = 0
    if per_slot:
        # A slot for each row that is sampled from, and then a snapshot for each sequence.
        num_extras = config.enable_prefix_caching + sum(each.has_state for each in decoders[1:])
        wanted = limits.max_num_samples + num_extras * limits.max_num_seqs
        for_one_request = (limits.paging.pages_needed(config.max_model_len or 1) + 1) * per_page
        room = min(int(kv_bytes * (_STATE_FRACTION if per_page else 1)), kv_bytes - for_one_request)
        num_slots = max(min(wanted, room // per_slot - 1), 1)
        kv_bytes -= (num_slots + 1) * per_slot
    if kv_bytes < 0:
        return 0, num_slots
    num_pages = kv_bytes // per_page - 1 if per_page else _MAX_PAGES
    return min(max(num_pages, 0), _MAX_PAGES), num_slots


def _longest_request(limits: Limits, num_pages: int) -> int:
    """The most tokens that so many pages hold for one request alone, up to the model's length."""
    lengths = range(1, limits.max_model_len + 1)
    return bisect.bisect_right(lengths, num_pages, key=limits.paging.pages_needed)


def _budget(
    config: EngineConfig, decoders: Sequence[Decoder], activation_bytes: int, other_bytes: int
) -> int:
    """The bytes that the KV cache and the pool may take together."""
    fraction = config.gpu_memory_utilization
    device = decoders[0].device
    if device.type == "cpu":
        return int(_ram_per_rank(config) * (_RAM_FRACTION if fraction is None else fraction))
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    towers = (decoder.tower.model for decoder in decoders if decoder.tower)
    weight_bytes = count_weight_bytes(*(decoder.model for decoder in decoders), *towers)
    allowed = int(total * (_GPU_FRACTION if fraction is None else fraction)) - weight_bytes
    # The graphs' own pool holds a second set of activations.
    graph_bytes = activation_bytes + _GRAPH_BYTES if config.compile and config.cuda_graphs else 0
    return min(allowed, free) - activation_bytes - graph_bytes - other_bytes


def count_weight_bytes(*models: nn.Module) -> int:
    """The memory that these models' weights take. What several of them share counts once."""
    by_address = {}
    for parameter in (each for model in models for each in model.parameters()):
        quantized = quantized_weight_of(parameter)
        for tensor in quantized.tensors().values() if quantized else [parameter]:
            storage = tensor.untyped_storage()
            by_address[storage.data_ptr()] = storage.nbytes()
    return sum(by_address.values())


def _ram_per_rank(config: EngineConfig) -> int:
    return available_memory() // config.tensor_parallel_size


def _pool_size(config: EngineConfig, decoder: Decoder, budget: int) -> int:
    """In elements: what the settings ask for, or else a part of the budget."""
    if not config.enable_lora:
        return 0
    rank = config.max_lora_rank or 1
    one_adapter = packed_size(decoder.lora_sites, decoder.spec.embedding, rank)
    if decoder.tower:
        one_adapter += packed_tower_size(adaptable_shapes(decoder.tower), rank)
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
