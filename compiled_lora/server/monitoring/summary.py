"""Logs what an engine has started as."""

import logging
from collections.abc import Collection
from typing import TYPE_CHECKING

from ...utils.host_memory import gib
from ...version import __version__
from ..config import ServingConfig

if TYPE_CHECKING:
    from ...engine.core import EngineCore

logger = logging.getLogger(__name__)

_MAX_LISTED = 20


def log_summary(core: "EngineCore", config: ServingConfig) -> None:
    """Log the version, the device, the type, the memory and the adapters."""
    # The engine's start must be the first to import torch.
    import torch

    from ...runner.memory import count_weight_bytes

    decoder = core.executor.runner.decoder
    limits = core.limits
    device = str(decoder.device)
    if decoder.device.type == "cuda":
        card = torch.cuda.get_device_properties(decoder.device)
        device += f" ({card.name}, {gib(card.total_memory)})"
    names = _listed(config.model_names)
    logger.info("compiled-lora %s serves %r as %s", __version__, config.model, names)
    logger.info(
        "device: %s; ranks: %d; type: %s; torch: %s; %s",
        device,
        core.config.tensor_parallel_size,
        str(decoder.dtype).removeprefix("torch."),
        torch.__version__,
        "compiled" if core.config.compile else "not compiled",
    )
    logger.info(
        "memory of a rank: weights %s; adapter pool %s; KV cache %s tokens; max_model_len %s",
        gib(count_weight_bytes(decoder.model)),
        gib(limits.pool.size * decoder.dtype.itemsize),
        f"{limits.pages_per_group * limits.page_size:,}",
        f"{limits.max_model_len:,}",
    )
    under_root = "; more under --lora-root" if config.lora_root else ""
    logger.info("adapters: %s%s", _listed(config.adapters) or "none", under_root)


def _listed(names: Collection[str]) -> str:
    listed = ", ".join(map(repr, list(names)[:_MAX_LISTED]))
    return f"{listed} and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else listed
