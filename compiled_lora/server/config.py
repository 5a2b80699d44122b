"""The server's settings."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .monitoring.config import MonitoringConfig
from .protocols.config import ProtocolConfig


class ServingConfig(NamedTuple):
    """What is served: the model, its engine's settings, and the adapters."""

    model: str
    engine_settings: Mapping[str, object]
    model_names: Sequence[str]
    adapters: Mapping[str, str]
    """Paths by name, to load at start-up."""
    lora_root: str | None = None
    protocol: ProtocolConfig = ProtocolConfig()
    monitoring: MonitoringConfig = MonitoringConfig()


class Cors(NamedTuple):
    """Which web pages may call the server. The names are those of Starlette's middleware."""

    allow_origins: Sequence[str]
    allow_methods: Sequence[str] = ("*",)
    allow_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False


class HttpConfig(NamedTuple):
    """The settings of the HTTP side."""

    host: str
    port: int
    api_keys: Sequence[str]
    allow_lora_updating: bool
    max_sequences: int
    """Most answers running or waiting."""
    cors: Cors | None = None
    root_path: str = ""
    """The prefix under which a proxy serves the routes."""
    has_openapi: bool = True
