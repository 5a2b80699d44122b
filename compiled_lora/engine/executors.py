"""Turns settings into what runs them, on one device or on several."""

from ..api.config import EngineConfig
from ..api.stats import CompileStats
from ..compiler.ingredients import Ingredients
from ..distributed.executor import ParallelExecutor
from ..distributed.tp_plan import sharding_for
from ..model.device import choose_device
from ..model.hf.config import PreTrainedConfig, load_hf_config
from ..model.loader import WHOLE_MODEL
from ..runner.executor import Executor
from ..runner.models import load_models
from ..runner.startup import start
from ..speculation.draft_model import find_draft_model


def create_executor(
    config: EngineConfig, hf_config: PreTrainedConfig, stats: CompileStats
) -> Executor:
    """Load, compile and warm up all that the settings name."""
    if config.is_parallel:
        return ParallelExecutor(config, hf_config, stats)
    device = choose_device(config.device)
    return Executor(start(config, hf_config, device, stats, find_draft_model(config, hf_config)))


def cache_ingredients(config: EngineConfig) -> list[Ingredients]:
    """What a start would look up, for the model and then for its draft. No weights are read."""
    hf_config = load_hf_config(config)
    device = choose_device(config.device)
    draft = find_draft_model(config, hf_config)
    sharding = sharding_for(config, rank=0) if config.is_parallel else WHOLE_MODEL
    models = load_models(config, hf_config, device, draft, sharding, without_weights=True)
    return [model.cache_ingredients(device) for model in models]
