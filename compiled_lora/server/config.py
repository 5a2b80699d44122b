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


class Tls(NamedTuple):
    """The server's certificate, and which clients' it trusts. The names are uvicorn's."""

    certfile: str
    keyfile: str | None = None
    ca_certs: str | None = None
    cert_reqs: int = 0
    """Whether a client needs a certificate, as an `ssl.VerifyMode`."""
    ciphers: str | None = None
    refreshes: bool = False
    """Whether to read the files again when they change."""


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
    tls: Tls | None = None
    uds: str | None = None
    """A Unix socket's path, to listen on in place of the host and the port."""
    keep_alive_seconds: int | None = None
    """How long a connection may be idle between requests, if not the default."""
    has_control_routes: bool = False
