"""`compiled-lora run-batch`: answer a file of requests in OpenAI's batch format."""

import argparse
import logging
from pathlib import Path

from ..api.config import EngineConfig
from ..server.monitoring.config import MonitoringConfig
from ..utils.imports import needing_extra
from .flags import Subcommands
from .serving_flags import add_serving_flags, start_serving

logger = logging.getLogger(__name__)


def register(commands: Subcommands) -> None:
    """Add the command and its flags."""
    text = "Answer a file of requests in OpenAI's batch format. Run it again to resume."
    parser = commands.add_parser("run-batch", help=text, description=text)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("-i", "--input-file", required=True, type=_local_path, metavar="IN.jsonl")
    add("-o", "--output-file", required=True, type=_local_path, metavar="OUT.jsonl")
    add_serving_flags(parser)


def run(options: argparse.Namespace) -> None:
    config = start_serving(options)
    engine = EngineConfig.from_arguments(config.model, config.engine_settings)
    monitoring = config.monitoring
    used = MonitoringConfig(
        log_level=monitoring.log_level, stats_interval=monitoring.stats_interval
    )
    if monitoring != used:
        logger.warning("run-batch has no access log and no metrics, so their flags have no effect")
    with needing_extra("serve"):
        from ..server.batch.run import run_batch
    run_batch(config, options.input_file, options.output_file, engine.max_num_seqs)


def _local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("it must be a local file, not a URL")
    return Path(text)
