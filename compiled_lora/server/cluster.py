"""Runs replicas on Ray Serve until told to stop."""

import contextlib
import logging
import os
import secrets
import signal
from typing import Any

from ..config import EngineConfig
from .messages import Front, Setup
from .run import bind

logger = logging.getLogger(__name__)

_NAME = "compiled_lora"
_DRAIN_SECONDS = 600


def serve_replicas(setup: Setup, front: Front, replicas: int) -> None:
    """On the cluster that RAY_ADDRESS names, or else on one of its own."""
    host, port, most_sequences = front.host, front.port, front.most_sequences
    if not (address := os.environ.get("RAY_ADDRESS")):
        _keep_ray_private()
        with bind(host, port) as listener:
            port = listener.getsockname()[1]
    import ray
    from ray import serve

    from .ingress import Ingress
    from .replica import Replica

    config = EngineConfig.from_arguments(setup.model, setup.settings)
    ray.init(address or "local", include_dashboard=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    shared: dict[str, Any] = {
        "graceful_shutdown_timeout_s": _DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    try:
        engines = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options=_resources(config, replicas, ray.cluster_resources(), address),
            # Ray turns to a replica that lacks the adapter once those that hold it are full.
            max_ongoing_requests=config.max_num_seqs,
            max_queued_requests=most_sequences,
            max_constructor_retry_count=1,
            **shared,
        ).bind(setup, most_sequences)
        ingress = serve.deployment(
            serve.ingress()(Ingress),
            ray_actor_options={"num_cpus": 0},
            max_ongoing_requests=2 * (most_sequences + replicas * config.max_num_seqs),
            **shared,
        )
        serve.start(http_options={"host": host, "port": port})
        try:
            serve.run(ingress.bind(engines, setup, front), name=_NAME)
        except RuntimeError as error:
            raise ValueError(f"the replicas did not start: {_cause(serve) or error}") from error
        logger.info("listening on http://%s:%d", host, port)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                signal.pause()
    finally:
        if _NAME in serve.status().applications:
            serve.delete(_NAME)
        ray.shutdown()


def _keep_ray_private() -> None:
    """Ray reads these as it is imported."""
    for name, value in {
        # This puts its ports on the loopback address, but for one that each replica opens.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_USAGE_STATS_ENABLED": "0",
    }.items():
        os.environ.setdefault(name, value)


def _cause(serve: Any) -> str:
    """Out of the traceback that Ray keeps for the engines' deployment."""
    report: str = serve.status().applications[_NAME].deployments["Replica"].message
    return report.partition("\nValueError: ")[2].strip()


def _resources(
    config: EngineConfig, replicas: int, available: dict[str, float], address: str | None
) -> dict[str, float]:
    """A cluster that was joined may yet grow, so its size refuses nothing."""
    gpus, each = available.get("GPU", 0), config.tensor_parallel_size
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        cores = available["CPU"] / replicas
        return {"num_cpus": 1 if address else int(cores) or int(cores * 100) / 100}
    if config.device not in ("auto", "cuda"):
        raise ValueError("Ray chooses each replica's GPUs: leave the number out of --device")
    if not address and gpus < replicas * each:
        raise ValueError(f"{replicas} replicas need {replicas * each} GPUs, and Ray sees {gpus:g}")
    return {"num_gpus": each, "num_cpus": 0}
