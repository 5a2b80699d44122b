"""The flags of the server's HTTP side: where it listens, and who may call it."""

import argparse
import functools
import logging
import os
import re

from ..errors import ConfigError, quote
from ..server.config import Cors, HttpConfig, Tls
from ..utils.checks import Checker
from .flags import add_switch
from .values import json_argument

logger = logging.getLogger(__name__)

_check = Checker(ConfigError)
_HOST = "127.0.0.1"
_PORT = 8000
_KEEP_ALIVE_VARIABLE = "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"
_DEV_MODE_VARIABLE = "VLLM_SERVER_DEV_MODE"
_ORIGIN = re.compile(r"\*|null|[a-z][\w+.-]*://[^/*,\s]+")


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("HTTP").add_argument
    switch = functools.partial(add_switch, add)
    add("--host", default=_HOST, help=f"Default: {_HOST}.")
    add("--port", type=int, default=_PORT, help=f"Default: {_PORT}. 0 takes a free one.")
    add("--uds", metavar="PATH", help="Listen on this Unix socket instead.")
    add("--api-key", nargs="+", metavar="KEY", help="Clients must send one. Default: VLLM_API_KEY.")
    add(
        "--allow-runtime-lora-updating",
        action="store_true",
        help="Add the load and unload routes, as VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 does.",
    )
    switch(
        "--enable-control-routes",
        f"Add the routes that pause it and put it to sleep, as {_DEV_MODE_VARIABLE}=1 does.",
    )
    add(
        "--max-queued-requests",
        "--max-num-queued-reqs",
        type=int,
        default=4096,
        metavar="N",
        help="Most answers running or waiting; more get a 429. Default: 4096.",
    )
    add(
        "--timeout-keep-alive",
        type=int,
        metavar="SECONDS",
        help=f"How long an idle connection is kept. Default: {_KEEP_ALIVE_VARIABLE}, or 60.",
    )
    add("--root-path", default="", metavar="/PATH", help="The prefix that a proxy serves under.")
    switch("--disable-fastapi-docs", "Leave out /openapi.json.")

    add("--ssl-certfile", metavar="FILE", help="Serve HTTPS, with this PEM certificate chain.")
    add("--ssl-keyfile", metavar="FILE", help="Its private key, if that is not in the same file.")
    add("--ssl-ca-certs", metavar="FILE", help="The authorities that sign clients' certificates.")
    add(
        "--ssl-cert-reqs",
        type=int,
        choices=range(3),
        default=0,
        help="A client's certificate is not asked for (0, the default), optional or required.",
    )
    add("--ssl-ciphers", metavar="LIST", help="OpenSSL's list of ciphers, for TLS 1.2.")
    switch("--enable-ssl-refresh", "Read those files again when they change.")

    for noun, text in (
        ("origins", "Web pages that may call the server, or a JSON list of them. Default: none."),
        ("methods", "The methods that they may use. Default: all."),
        ("headers", "The headers that they may send. Default: all."),
    ):
        add(f"--allowed-{noun}", nargs="+", type=_names, metavar=noun[:-1].upper(), help=text)
    switch("--allow-credentials", "Let them send cookies and client certificates.")


def http_config(options: argparse.Namespace) -> HttpConfig:
    _check.integer("--max-queued-requests", options.max_queued_requests, 1)
    keys = options.api_key or [key for key in [os.environ.get("VLLM_API_KEY")] if key]
    if not all(keys):
        raise ConfigError("--api-key must not be empty")
    if options.uds is not None:
        _check.text("--uds", options.uds)
        if (options.host, options.port) != (_HOST, _PORT):
            logger.warning("--host and --port have no effect with --uds")
    allows_updating = _is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    return HttpConfig(
        host=options.host,
        port=options.port,
        uds=options.uds,
        api_keys=keys,
        allow_lora_updating=options.allow_runtime_lora_updating or allows_updating,
        has_control_routes=options.enable_control_routes or _is_set(_DEV_MODE_VARIABLE),
        max_sequences=options.max_queued_requests,
        keep_alive_seconds=_keep_alive_seconds(options.timeout_keep_alive),
        root_path=_root_path(options.root_path),
        has_openapi=not options.disable_fastapi_docs,
        tls=_tls(options),
        cors=_cors(options),
    )


def check_for_replicas(http: HttpConfig) -> None:
    """Refuse what needs a single engine, or our own listener in place of Ray Serve's proxy."""
    if http.has_control_routes:
        raise ConfigError(
            f"--enable-control-routes, or {_DEV_MODE_VARIABLE}, is not supported with --replicas: "
            "one that Ray restarts would not be paused or asleep"
        )
    for flag, value in (
        ("--ssl-certfile", http.tls),
        ("--uds", http.uds),
        (f"--timeout-keep-alive, or {_KEEP_ALIVE_VARIABLE},", http.keep_alive_seconds),
    ):
        if value is not None:
            raise ConfigError(f"{flag} is not supported with --replicas: Ray Serve's proxy listens")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def _names(text: str) -> list[str]:
    """One name, or vLLM's JSON list of them."""
    names = json_argument(text) if text.lstrip().startswith("[") else [text]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise argparse.ArgumentTypeError(f"{quote(text)} is not a list of strings")
    return names


def _keep_alive_seconds(seconds: int | None) -> int | None:
    if seconds is not None:
        _check.integer("--timeout-keep-alive", seconds, 0)
        return seconds
    text = os.environ.get(_KEEP_ALIVE_VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"{_KEEP_ALIVE_VARIABLE} must be whole seconds, not {quote(text)}")
    return int(text) if text else None


def _root_path(given: str) -> str:
    path = f"/{given.strip('/')}".removesuffix("/")
    if not re.fullmatch(r"(/[\w.~-]+)*", path):
        raise ConfigError(f"--root-path must be a path such as /llm, not {quote(given)}")
    if path == "/v1":  # it would be taken off each route's own path
        raise ConfigError("--root-path must not be /v1, with which the routes start already")
    return path


def _tls(options: argparse.Namespace) -> Tls | None:
    tls = Tls(
        certfile=options.ssl_certfile,
        keyfile=options.ssl_keyfile,
        ca_certs=options.ssl_ca_certs,
        cert_reqs=options.ssl_cert_reqs,
        ciphers=options.ssl_ciphers,
        refreshes=options.enable_ssl_refresh,
    )
    if options.ssl_certfile is None:
        if any(tls):
            raise ConfigError("the other flags for TLS need --ssl-certfile")
        return None
    if tls.cert_reqs and not tls.ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check certificates against")
    if tls.ca_certs and not tls.cert_reqs:
        logger.warning("--ssl-ca-certs has no effect: --ssl-cert-reqs 2 asks for certificates")
    return tls


def _cors(options: argparse.Namespace) -> Cors | None:
    def joined(lists: list[list[str]] | None, default: list[str]) -> list[str]:
        return default if lists is None else [name for names in lists for name in names]

    cors = Cors(
        allow_origins=joined(options.allowed_origins, []),
        allow_methods=[method.upper() for method in joined(options.allowed_methods, ["*"])],
        allow_headers=joined(options.allowed_headers, ["*"]),
        allow_credentials=options.allow_credentials,
    )
    for origin in cors.allow_origins:
        if not _ORIGIN.fullmatch(origin):
            expected = "* or origins such as https://example.com, with no path"
            raise ConfigError(f"--allowed-origins takes {expected}, not {quote(origin)}")
    if cors.allow_origins:
        return cors
    if options.allowed_methods or options.allowed_headers or options.allow_credentials:
        logger.warning("the other flags for CORS have no effect without --allowed-origins")
    return None
