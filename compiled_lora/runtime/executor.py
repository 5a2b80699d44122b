"""Runs the engine's plans: on one device, or on every rank of tensor parallelism."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import collector
from ..config import EngineConfig
from ..errors import RankError
from ..model import load
from ..ranks.group import Group
from ..ranks.launch import join_or_start
from ..stats import CompileStats
from ..step import Pending, Plan
from . import lockstep
from .runner import Runner
from .startup import start

_MAY_DIFFER = ("model", "tokenizer", "skip_tokenizer_init", "device", "cache_dir", "debug_dump_dir")
"""Between the machines of a torchrun."""


class Executor:
    def __init__(self, config: EngineConfig, model_config: Any, stats: CompileStats) -> None:
        """In a rank that torchrun has started, other than the first, this ends the process."""
        self.device = _device(config)
        self._group = group = join_or_start(config) if config.is_parallel else None
        if group and group.rank:
            serve_as_follower(config, group)
            raise SystemExit(0)
        with self.on_device(), _starting(config, group):
            started = start(config, model_config, self.device, stats, group)
        self.runner, self.speculation, self.targets = started
        self.close: Callable[[], object] = functools.partial(_stop, self.runner, group)
        if group:  # also when the executor is dropped, or Python exits
            self.close = weakref.finalize(self, self.close)

    def launch(self, plan: Plan) -> Pending:
        if self._group:
            return lockstep.lead(self.runner, self._group, plan)
        return self.runner.launch(plan)

    def check(self) -> None:
        """Raises RankError if a rank has been lost."""
        if self._group:
            self._group.check()

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        return _on(self.device)


def serve_as_follower(config: EngineConfig, group: Group) -> None:
    with collector.paused_for_start_up(), _starting(config, group):
        device = _device(config, group.place.local_rank)
        with _on(device):
            started = start(config, load.load_config(config), device, CompileStats(), group)
    try:
        with _on(device):
            lockstep.follow(started.runner, group)
    finally:
        _stop(started.runner, group)


def _device(config: EngineConfig, local_rank: int = 0) -> torch.device:
    """Ranks take consecutive GPUs, from the one that `device` names."""
    first = load.choose_device(config.device)
    if first.type != "cuda" or not config.is_parallel:
        return first
    needed = local_rank + 1 if config.torchrun_rank is not None else config.tensor_parallel_size
    if first.index + needed > (count := torch.cuda.device_count()):
        raise ValueError(
            f"tensor_parallel_size needs {needed} GPUs here from {first} on, but torch sees {count}"
        )
    return torch.device("cuda", first.index + local_rank)


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@contextlib.contextmanager
def _starting(config: EngineConfig, group: Group | None) -> Iterator[None]:
    """Ranks must agree on their settings, and one that cannot start tells the others why."""
    try:
        if group and config.torchrun_rank is not None:
            own = {k: v for k, v in dataclasses.asdict(config).items() if k not in _MAY_DIFFER}
            first = group.exchange(own)[0]
            if different := [name for name in own if own[name] != first.get(name)]:
                raise ValueError(f"it differs from rank 0 in {', '.join(different)}")
        yield
    except BaseException as error:
        if group:
            with contextlib.suppress(RuntimeError):  # the store may have gone with rank 0
                group.refuse(str(error) or repr(error))
            group.close()
        raise


def _stop(runner: Runner, group: Group | None) -> None:
    with contextlib.suppress(RankError), group.waiting() if group else contextlib.nullcontext():
        if group and group.rank == 0:
            group.send(None)
        if runner.decoder.device.type == "cuda":
            torch.cuda.synchronize(runner.decoder.device)
    if group:
        runner.drop_graphs()
        group.close()
