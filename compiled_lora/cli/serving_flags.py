"""The flags that `serve` and `run-batch` share: what is served, and under which names."""

import argparse

from ..api.adapter_url import url_fault
from ..api.config import EngineConfig
from ..errors import ConfigError
from ..server.config import ServingConfig
from ..server.monitoring.logs import start_logging
from .adapter_flags import add_adapter_flags, parse_adapters
from .flags import add_engine_flags, engine_settings, start_llm
from .monitoring_flags import add_monitoring_flags, monitoring_config
from .protocol_flags import add_protocol_flags, protocol_config


def add_serving_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--served-model-name", nargs="+", metavar="NAME", help="Default: MODEL.")
    add_adapter_flags(parser)
    add("--lora-root", metavar="DIR", help="Serve any adapter under this folder or URL, by name.")
    add_protocol_flags(parser)
    add_monitoring_flags(parser)
    add_engine_flags(parser)


def serving_config(options: argparse.Namespace) -> ServingConfig:
    names = options.served_model_name or [options.model]
    if fault := url_fault(options.lora_root or ""):  # before Ray has it, and may log it
        raise ConfigError(f"--lora-root is refused: {fault}")
    return ServingConfig(
        model=options.model,
        engine_settings=engine_settings(options),
        model_names=names,
        adapters=parse_adapters(options.lora_modules, names),
        lora_root=options.lora_root,
        protocol=protocol_config(options),
        monitoring=monitoring_config(options),
    )


def start_serving(options: argparse.Namespace) -> ServingConfig:
    """Start the log, and check the flags. Under torchrun, only rank 0 returns."""
    start_logging(monitoring_config(options))
    config = serving_config(options)
    if EngineConfig.from_arguments(config.model, config.engine_settings).torchrun_rank:
        start_llm(options)  # runs rank 0's steps, and ends the process
    return config
