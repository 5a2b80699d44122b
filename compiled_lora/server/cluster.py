"""Runs replicas on Ray Serve until told to stop."""

import contextlib
import logging
import os
import secrets
import signal
import sys
from types import ModuleType

from ..api.config import EngineConfig
from ..errors import ConfigError
from ..utils.plural import counted
from .config import HttpConfig, ServingConfig
from .connections import DRAIN_SECONDS
from .run import bind

logger = logging.getLogger(__name__)

_NAME = "compiled_lora"


def serve_replicas(config: ServingConfig, http: HttpConfig, replicas: int) -> None:
    """Serve several engines, on the cluster that RAY_ADDRESS names or else on one of our own."""
    _keep_logs_whole()
    port = http.port
    if not (address := os.environ.get("RAY_ADDRESS")):
        _keep_ray_private()
    if not (address and port):
        with bind(http.host, port) as listener:
            port = listener.getsockname()[1]
    import ray
    from ray import serve

    from .ingress import Ingress
    from .replica import Replica
    from .saved_adapters import SavedAdapters

    engine = EngineConfig.from_arguments(config.model, config.engine_settings)
    ray.init(address or "local", include_dashboard=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    saved = SavedAdapters(config.adapters)
    common = {
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    try:
        engines = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options=_resources(engine, replicas, ray.cluster_resources(), address),
            # Ray turns to a replica that lacks the adapter once those that hold it are full.
            max_ongoing_requests=engine.max_num_seqs,
            max_queued_requests=http.max_sequences,
            max_constructor_retry_count=1,
            **common,
        ).bind(config, http.max_sequences)
        ingress = serve.deployment(
            serve.ingress()(Ingress),
            ray_actor_options={"num_cpus": 0},
            max_ongoing_requests=2 * (http.max_sequences + replicas * engine.max_num_seqs),
            **common,
        )
        host, port = _start_proxy(serve, http.host, port)
        try:
            serve.run(ingress.bind(engines, saved, config, http), name=_NAME)
        except RuntimeError as error:
            raise _start_failure(serve, error) from error
        logger.info("listening on http://%s:%d", host, port)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                signal.pause()
    finally:
        if _NAME in serve.status().applications:
            serve.delete(_NAME)
        saved.clear()
        ray.shutdown()


def _keep_logs_whole() -> None:
    """Ray would fold replicas' lines that differ only in words with digits, such as `sql-v2`."""
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if not sys.stderr.isatty():
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")


def _keep_ray_private() -> None:
    """Keep a cluster of our own to this machine. Ray reads these as it is imported."""
    for name, value in {
        # This puts its ports on the loopback address, but for one that each replica opens.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
    }.items():
        os.environ.setdefault(name, value)


def _start_proxy(serve: ModuleType, host: str, port: int) -> tuple[str, int]:
    """Where Ray Serve listens: at this address, unless it was running already."""
    serve.start(http_options={"host": host, "port": port})
    # Ray has only a private name for this.
    actual = serve.context._get_global_client().http_config  # noqa: SLF001
    if (actual.host, actual.port) != (host, port):
        logger.warning(
            "Ray Serve already runs on this cluster, so --host and --port have no effect. "
            "To move it, run `serve shutdown` first"
        )
    return actual.host, actual.port


def _start_failure(serve: ModuleType, error: RuntimeError) -> Exception:
    """Why the engines did not start, out of the traceback that Ray keeps."""
    report: str = serve.status().applications[_NAME].deployments["Replica"].message
    if mistake := report.partition("ConfigError: ")[2].strip():
        return ConfigError(f"the replicas did not start: {mistake}")
    return ChildProcessError(f"the replicas did not start: {report or error}")


def _resources(
    config: EngineConfig, replicas: int, available: dict[str, float], address: str | None
) -> dict[str, float]:
    """What each replica asks for. A joined cluster may yet grow, so its size refuses nothing."""
    gpus = available.get("GPU", 0)
    each = config.tensor_parallel_size
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        cores = available["CPU"] / replicas
        return {"num_cpus": 1 if address else int(cores) or int(cores * 100) / 100}
    if config.device not in ("auto", "cuda"):
        raise ConfigError("Ray chooses each replica's GPUs: leave the number out of --device")
    if not address and gpus < replicas * each:
        needed = counted(replicas * each, "GPU")
        raise ConfigError(f"--replicas {replicas} needs {needed}, and Ray sees {gpus:g}")
    return {"num_gpus": each, "num_cpus": 0}
