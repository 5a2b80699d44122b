"""Starts an engine, with all the work that can overlap with importing torch."""

from typing import TYPE_CHECKING

from ..api.config import EngineConfig
from ..api.stats import CompileStats
from ..compiler import worker_server
from ..utils import bytecode, cuda_driver
from ..utils.gc_control import gc_paused_for_startup
from ..utils.imports import fast_imports

if TYPE_CHECKING:
    from .core import EngineCore


def start_core(
    config: EngineConfig, stats: CompileStats, *, defers_graphs: bool = False
) -> "EngineCore":
    """Start an engine. torch is imported only here, so that the GPU can start up meanwhile.

    With `defers_graphs` it is ready sooner, and its first steps wait while graphs are captured.
    """
    with (
        cuda_driver.initializing_in_background("cpu" if config.torchrun_rank else config.device),
        bytecode.compiling_in_background(),
        worker_server.starting_early(config),
    ):
        with stats.phase("import"), fast_imports():
            from ..model import device

            device.prepare_in_background(config.device)
            from .core import EngineCore
        core = EngineCore(config, stats)
    if not defers_graphs:
        with gc_paused_for_startup():
            core.executor.capture_remaining_graphs()
    return core
