"""Takes a launch line as far as the configs that it describes."""

import shlex
from typing import NamedTuple

from compiled_lora.api.config import EngineConfig
from compiled_lora.api.vllm_options.rule import warn_once
from compiled_lora.cli import build_parser
from compiled_lora.cli.http_flags import http_config
from compiled_lora.cli.serving_flags import serving_config
from compiled_lora.server.config import HttpConfig, ServingConfig


class Configs(NamedTuple):
    engine: EngineConfig
    serving: ServingConfig
    http: HttpConfig | None

    def pick(self, names):
        """Fields by name, from whichever config has each."""
        everything = (*self, self.serving.protocol)
        return {n: next(getattr(c, n) for c in everything if hasattr(c, n)) for n in names}


def configs(line):
    warn_once.cache_clear()
    options = build_parser().parse_args(shlex.split(line))
    serving = serving_config(options)
    engine = EngineConfig.from_arguments(serving.model, serving.engine_settings)
    return Configs(engine, serving, http_config(options) if line.startswith("serve") else None)
