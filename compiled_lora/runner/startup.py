"""Start-up: load, compile, measure a step's memory, allocate the rest, and capture graphs."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..adapters.adapter import PoolLimits
from ..adapters.store.packing import blank_adapter
from ..api.config import EngineConfig, not_batch_invariant
from ..api.stats import CompileStats
from ..compiler import triton_files
from ..compiler.cache import Cache
from ..compiler.capture import GraphRecorder
from ..errors import ConfigError, UnsupportedModelError
from ..model.decoder import Decoder
from ..model.device import on_device, prepare_in_background
from ..model.hf.config import PreTrainedConfig, has_vision, max_positions, stated_positions
from ..model.hf.image_probe import probe_images
from ..model.hf.probe import probe_model
from ..model.loader import WHOLE_MODEL, LoadedModel, Sharding
from ..model.spec import ModelSpec
from ..model.targets import AdapterTargets
from ..ops.layout import MAX_RANK, MAX_STEP_TILES, PAGE_SIZE, TILE_RANK
from ..passes import check_names
from ..scheduler.limits import Limits
from . import warmup
from .compilation import CacheEntry
from .images import profile_images
from .memory import plan_memory
from .model_runner import ModelRunner, Programs, RankCommunicator
from .models import DraftModel, ServedModel, load_models
from .sleep import DeviceMemory, ReleasableMemory
from .startup_errors import explaining_startup_errors

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


class RankGroup(RankCommunicator, Protocol):
    """What start-up needs of the other ranks. They work alone until they size their memory."""

    def connect(self, device: torch.device) -> None: ...

    def exchange(self, value: _T) -> list[_T]: ...


class Started(NamedTuple):
    """One rank, ready to step."""

    runner: ModelRunner
    draft_runner: ModelRunner | None
    targets: AdapterTargets
    eos_token_ids: frozenset[int]
    memory: DeviceMemory
    image_refusal: str | None
    """Why the model takes no images."""


class _Prepared(NamedTuple):
    """A model that has been compiled and warmed up, and has no KV cache yet."""

    loaded: LoadedModel
    decoder: Decoder
    programs: Programs | None
    activation_bytes: int = 0
    image_bytes: int = 0


@explaining_startup_errors()
def start(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    device: torch.device,
    stats: CompileStats,
    draft: DraftModel | None = None,
    sharding: Sharding = WHOLE_MODEL,
    group: RankGroup | None = None,
) -> Started:
    """Bring one rank up. What can be refused without the weights is refused first."""
    cache = Cache(config.cache_dir) if config.compile else None
    check_names(config.disabled_passes)
    if config.batch_invariant:
        check_invariant_device(device)
    limits = _initial_limits(config, device, hf_config)
    with on_device(device):
        prepare_in_background(device.type)
        on_gpu = device.type == "cuda"
        memory = ReleasableMemory(device) if on_gpu and config.enable_sleep_mode else DeviceMemory()
        recorder = GraphRecorder(device, memory.graph_pool()) if on_gpu else None
        with stats.phase("load weights"):
            models = load_models(config, hf_config, device, draft, sharding)
        prepared = [_prepare(model, limits, cache, recorder, stats) for model in models]
        del models  # and with them a tower that turned out to be of no use
        if group:
            with stats.phase("connect ranks"):
                group.connect(device)
        with stats.phase("allocate"):
            runners = _allocate(config, prepared, limits, memory, group)
        if recorder and config.compile and config.cuda_graphs:
            for runner in runners:
                plan = warmup.dummy_plan(runner, 1, 1, has_lora=False)
                runner.capture_graphs(recorder, plan, stats)
                if group:  # whose steps have a time limit
                    runner.capture_remaining_graphs()
    if group:
        for other in group.exchange(stats)[1:]:
            stats.add_rank(other)
    runner, *draft_runners = runners
    loaded = prepared[0].loaded
    if loaded.image_refusal and config.max_images and has_vision(hf_config) and not sharding.rank:
        logger.warning("images will be refused, and only text served: %s", loaded.image_refusal)
    targets = AdapterTargets(loaded, runner.decoder.spec)
    draft_runner = next(iter(draft_runners), None)
    return Started(
        runner, draft_runner, targets, loaded.eos_token_ids, memory, loaded.image_refusal
    )


def _prepare(
    model: ServedModel,
    limits: Limits,
    cache: Cache | None,
    recorder: GraphRecorder | None,
    stats: CompileStats,
) -> _Prepared:
    """Get a model's spec and programs and, on a GPU, load its kernels and measure a step."""
    model, spec, entry = _find_spec(model, cache, stats)
    decoder = model.create_decoder(spec)
    if decoder.is_batch_invariant and decoder.has_state:
        raise not_batch_invariant("recurrent layers sum in another order in prefill than in decode")

    if decoder.lora_sites:  # dummy steps need room for one adapter
        size = blank_adapter(decoder.lora_sites, decoder.dtype).placement.adapter.size
        limits = dataclasses.replace(limits, pool=dataclasses.replace(limits.pool, size=size))
    limits = _limits_for(decoder, limits)
    if recorder is None:
        programs = entry.load_programs(decoder, limits, stats) if entry else None
        return _Prepared(model.loaded, decoder, programs)
    with triton_files.private_cache() if entry else contextlib.nullcontext(), recorder.stream():
        programs = entry.load_programs(decoder, limits, stats) if entry else None
        if programs is None:
            with stats.phase("build kernels"):
                warmup.build_kernels(decoder, limits, None)
        with stats.phase("warm up"):
            activation_bytes = warmup.profile_step(decoder, limits, programs)
    with stats.phase("warm up"):  # on the stream of the steps, since no graph has the tower
        image_bytes = profile_images(decoder, limits) if decoder.tower else 0
    return _Prepared(model.loaded, decoder, programs, activation_bytes, image_bytes)


def _find_spec(
    model: ServedModel, cache: Cache | None, stats: CompileStats
) -> tuple[ServedModel, ModelSpec, CacheEntry | None]:
    """From the model's entry, or by probing. The model loses a tower that turns out to be refused.

    Such a refusal is not cached, since a file that is not in the key may be its cause.
    """
    entry = None
    if cache:
        with stats.phase("cache"):
            ingredients = model.cache_ingredients(model.loaded.model.device)
            entry = CacheEntry(model.config, cache, ingredients)
            if spec := entry.read_spec():
                return model, spec, entry
    with stats.phase("probe"):
        spec = probe_model(model.loaded.model)
        if model.loaded.tower is None:
            return model, spec, entry
        try:
            return model, probe_images(model.loaded.model, spec, model.loaded.tower), entry
        except UnsupportedModelError as error:
            text_only = model._replace(loaded=model.loaded.without_tower(str(error)))
    return _find_spec(text_only, cache, stats)


def _allocate(
    config: EngineConfig,
    prepared: Sequence[_Prepared],
    limits: Limits,
    memory: DeviceMemory,
    group: RankGroup | None,
) -> list[ModelRunner]:
    """Give each model its runner, with what memory is left. Only the first is sharded."""
    decoders = [each.decoder for each in prepared]
    memory.preserve(_constants(decoders))  # while there is room to move them
    activation_bytes = sum(each.activation_bytes for each in prepared)
    limits = _limits_for(prepared[0].decoder, limits)
    if config.speculative_config and config.speculative_config.model:
        # A draft model's layers are in the first group's pages, and may see further back.
        limits = dataclasses.replace(limits, windows=(0, *limits.windows[1:]))
    limits = plan_memory(config, decoders, limits, activation_bytes, prepared[0].image_bytes)
    if group:
        limits = _smallest(group.exchange(limits))
    target, *drafts = prepared
    with memory.disposable():
        runners = [
            ModelRunner(
                target.decoder,
                limits,
                target.programs,
                group,
                processes_logprobs=config.logprobs_mode == "processed_logprobs",
            ),
            *(
                ModelRunner(d.decoder, _limits_for(d.decoder, limits), d.programs, is_draft=True)
                for d in drafts
            ),
        ]
    memory.preserve(_constants(decoders))  # the runners have bound a few more
    return runners


def _constants(decoders: Sequence[Decoder]) -> Iterator[Tensor]:
    """All that these decoders read, but for their KV caches and their adapter pools."""
    for decoder in decoders:
        caches = decoder.resizable_state()
        yield from (tensor for name, tensor in decoder.state().items() if name not in caches)
        yield from decoder.tower.tensors.values() if decoder.tower else ()


def check_invariant_device(device: torch.device) -> None:
    """Refuse `batch_invariant` where the ops have no fixed order of sums."""
    if device.type != "cuda" or torch.version.hip:
        raise not_batch_invariant("only the kernels for NVIDIA's GPUs have a fixed order of sums")


def _initial_limits(
    config: EngineConfig, device: torch.device, hf_config: PreTrainedConfig
) -> Limits:
    """The final limits on a step, but no KV cache and no pool yet."""
    max_tokens = config.max_num_batched_tokens or (8192 if device.type == "cuda" else 2048)
    num_drafts = (
        config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    )
    if num_drafts and (num_rows := config.max_num_seqs * (num_drafts + 1)) > max_tokens:
        raise ConfigError(
            f"max_num_seqs ({config.max_num_seqs}) x (num_speculative_tokens ({num_drafts}) + 1) "
            f"exceeds max_num_batched_tokens ({max_tokens}): raise max_num_batched_tokens to "
            f"{num_rows}, or lower max_num_seqs or num_speculative_tokens"
        )
    return Limits(
        max_num_batched_tokens=max_tokens,
        max_num_seqs=min(config.max_num_seqs, max_tokens),
        max_model_len=_max_model_len(config, hf_config),
        page_size=PAGE_SIZE,
        num_pages=0,
        pool=PoolLimits(
            max_step_tiles=MAX_STEP_TILES,
            max_request_tiles=MAX_RANK // TILE_RANK,
            max_loras=config.max_loras,
        ),
        num_speculative_tokens=num_drafts,
    )


def _max_model_len(config: EngineConfig, hf_config: PreTrainedConfig) -> int:
    length = config.max_model_len or stated_positions(hf_config)
    positions = max_positions(hf_config)
    if length is None:
        message = "the model's config gives no context length: set max_model_len"
        raise ConfigError(message, "max_model_len")
    if positions is not None and length > positions:
        message = f"max_model_len is {length}, but the model has {positions} positions"
        raise ConfigError(f"{message}: for more, scale its RoPE with hf_overrides", "max_model_len")
    return length


def _limits_for(decoder: Decoder, limits: Limits) -> Limits:
    """The limits as they hold for one model: a draft takes no adapters, and may be shorter."""
    return dataclasses.replace(
        limits,
        max_model_len=min(decoder.spec.max_positions or limits.max_model_len, limits.max_model_len),
        pool=limits.pool if decoder.lora_sites else PoolLimits(),
        windows=decoder.page_layout.windows,
        max_short_length=decoder.max_short_length,
    )


def _smallest(of_each_rank: Sequence[Limits]) -> Limits:
    """Limits that every rank has the memory for."""
    return dataclasses.replace(
        of_each_rank[0],
        num_pages=min(limits.num_pages for limits in of_each_rank),
        num_state_slots=min(limits.num_state_slots for limits in of_each_rank),
        max_model_len=min(limits.max_model_len for limits in of_each_rank),
        pool=min((limits.pool for limits in of_each_rank), key=lambda pool: pool.size),
    )
