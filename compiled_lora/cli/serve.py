"""`compiled-lora serve`: the OpenAI-compatible server."""

import argparse
import os
from pathlib import Path
from typing import Any

from ..config import EngineConfig
from ..errors import check_integer, needing_extra
from ..server.messages import Front, Setup
from .adapter_flags import add_adapter_flags, parse_adapters
from .engine_flags import add_engine_flags, engine_settings, start_llm


def register(commands: Any) -> None:
    text = "Serve OpenAI's completions and chat routes, with vLLM's adapter routes."
    parser = commands.add_parser("serve", help=text, description=text)
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="Default: 127.0.0.1.")
    add("--port", type=int, default=8000, help="Default: 8000. 0 takes a free one.")
    add("--api-key", nargs="+", metavar="KEY", help="Guards /v1. Default: VLLM_API_KEY, if set.")
    add("--served-model-name", nargs="+", metavar="NAME", help="Default: MODEL.")
    add("--chat-template", metavar="FILE", help="A Jinja file, or its text, for every chat.")
    add_adapter_flags(parser)
    add("--lora-root", metavar="DIR", help="Serve any adapter under this folder, by its name.")
    add(
        "--allow-runtime-lora-updating",
        action="store_true",
        help="Add the load and unload routes, as VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 does.",
    )
    add(
        "--max-queued-requests",
        type=int,
        default=4096,
        metavar="N",
        help="Most answers running or waiting; more get a 429. Default: 4096.",
    )
    add("--replicas", type=int, metavar="N", help="Run so many engines on Ray Serve.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    settings, names = engine_settings(options), options.served_model_name or [options.model]
    if EngineConfig.from_arguments(options.model, settings).torchrun_rank:
        start_llm(options)  # runs rank 0's steps, and ends the process
    check_integer("--max-queued-requests", options.max_queued_requests, 1)
    adapters = parse_adapters(options.lora_modules, names)
    keys = options.api_key or [key for key in [os.environ.get("VLLM_API_KEY")] if key]
    if not all(keys):
        raise ValueError("--api-key must not be empty")
    allowed = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower()
    with needing_extra("serve"):
        from ..server.cluster import serve_replicas
        from ..server.run import serve
    template = None if options.chat_template is None else _read_template(options.chat_template)
    setup = Setup(options.model, settings, names, [*adapters.items()], options.lora_root, template)
    updating = options.allow_runtime_lora_updating or allowed in ("1", "true")
    front = Front(options.host, options.port, keys, updating, options.max_queued_requests)
    if options.replicas is None:
        serve(setup, front)
        return
    check_integer("--replicas", options.replicas, 1)
    with needing_extra("ray"):
        serve_replicas(setup, front, options.replicas)


def _read_template(given: str) -> str:
    try:
        text = given if "{" in given else Path(given).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--chat-template is neither Jinja nor a readable file: {error}") from None
    if "{" not in text:
        raise ValueError(f"--chat-template {given} holds no Jinja")
    return text
