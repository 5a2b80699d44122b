"""Makes every rank run the plans that rank 0 is given, in the same order."""

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch

from ..adapters.adapter import Placement, Upload
from ..api.config import EngineConfig
from ..api.stats import CompileStats
from ..errors import ConfigError, RankError, RequestError
from ..model.device import choose_device, on_device
from ..model.hf.config import PreTrainedConfig, load_hf_config
from ..runner.executor import Executor
from ..runner.model_runner import ModelRunner
from ..runner.startup import Started, start
from ..scheduler.plan import (
    Bitmasks,
    PendingResult,
    StepPlan,
    StepResult,
)
from ..speculation.draft_model import find_draft_model
from ..utils.gc_control import gc_paused, gc_paused_for_startup
from .group import Group
from .launch import join_or_start
from .messages import PlanMessage
from .tp_plan import sharding_for

_MAY_DIFFER = ("model", "tokenizer", "skip_tokenizer_init", "device", "cache_dir", "debug_dump_dir")
"""The settings that need not be equal on the machines of a torchrun."""


class ParallelExecutor(Executor):
    """Rank 0's executor, which sends each plan to the workers before it launches it."""

    def __init__(
        self, config: EngineConfig, hf_config: PreTrainedConfig, stats: CompileStats
    ) -> None:
        """Start the ranks. Under torchrun, all but the first serve here, and then exit."""
        device = _device_of(config, local_rank=0)
        self.group = join_or_start(config)
        if self.group.rank:
            run_worker(config, self.group)
            raise SystemExit(0)
        with _starting_together(config, self.group):
            started = _start_rank(config, hf_config, device, stats, self.group)
        super().__init__(started)
        self._own = Executor(started)
        # This also runs when the executor is dropped, or Python exits.
        self._stop = weakref.finalize(self, _stop_rank, self.runner, self.group)

    def execute_model(self, plan: StepPlan) -> Callable[[Bitmasks], PendingResult]:
        with self.group.waiting():
            self.group.send(PlanMessage.from_plan(plan))
            uploads = []
            for placement, values in plan.uploads:
                shards = values.chunk(self.group.size)
                self.group.scatter(torch.empty_like(shards[0]), shards)
                uploads.append(Upload(placement, shards[0]))
            sample = super().execute_model(dataclasses.replace(plan, uploads=uploads))

        def sample_together(bitmasks: Bitmasks) -> PendingResult:
            with self.group.waiting():
                return _WatchedResult(sample(bitmasks), self.group)

        return sample_together

    def sleep(self) -> None:
        self._on_every_rank(operator.methodcaller("sleep"))

    def wake_up(self, tags: Collection[str]) -> None:
        self._on_every_rank(operator.methodcaller("wake_up", tuple(tags)))

    def _on_every_rank(self, call: "operator.methodcaller") -> None:
        """Have each rank's own `Executor` take a call. One that is refused leaves them in step."""
        with self.group.waiting():
            self.group.send(call)
            refusals = _call_together(call, self._own, self.group)
        if refusal := next(filter(None, refusals), None):
            raise refusal

    def check_ranks(self) -> None:
        with self.group.waiting():
            pass

    def check_health(self) -> None:
        with self.group.waiting():
            super().check_health()

    def close(self) -> None:
        self._stop()


def run_worker(config: EngineConfig, group: Group) -> None:
    """Be one of the ranks after the first: start, and run rank 0's plans until it stops."""
    with gc_paused_for_startup(), _starting_together(config, group):
        device = _device_of(config, group.place.local_rank)
        own = Executor(_start_rank(config, load_hf_config(config), device, CompileStats(), group))
    try:
        with on_device(device):
            _follow_plans(own, group)
    finally:
        _stop_rank(own.runner, group)


class _WatchedResult(NamedTuple):
    """A step's result, which the watchdog will not let be waited for without end."""

    pending: PendingResult
    group: Group

    def wait(self) -> StepResult:
        with self.group.waiting():
            return self.pending.wait()


def _call_together(
    call: "operator.methodcaller", own: Executor, group: Group
) -> list[Exception | None]:
    """Make a call that every rank makes. Returns what each has raised for want of memory."""
    refusal: Exception | None = None
    try:
        call(own)
    except (RequestError, torch.OutOfMemoryError) as error:
        refusal = type(error)(f"rank {group.rank}: {error}")
    return group.exchange(refusal)


def _follow_plans(own: Executor, group: Group) -> None:
    runner = own.runner
    pool = runner.pool.storage
    resident: dict[int, Placement] = {}
    while True:
        with gc_paused():
            message = group.receive()
            if isinstance(message, operator.methodcaller):
                _call_together(message, own, group)
                continue
            if not isinstance(message, PlanMessage):
                return
            uploads = []
            for new in message.uploads:
                values = torch.empty(new.adapter.size, dtype=pool.dtype, pin_memory=pool.is_cuda)
                group.scatter(values)
                uploads.append(Upload(new, values))
                resident = {
                    at: p for at, p in resident.items() if not p.region.overlaps(new.region)
                }
                resident[new.start] = new
            runner.execute(message.to_plan(resident, uploads))


def _start_rank(
    config: EngineConfig,
    hf_config: PreTrainedConfig,
    device: torch.device,
    stats: CompileStats,
    group: Group,
) -> Started:
    if group.rank:
        config = dataclasses.replace(config, debug_dump_dir=None)
    draft = find_draft_model(config, hf_config)
    return start(config, hf_config, device, stats, draft, sharding_for(config, group.rank), group)


def _stop_rank(runner: ModelRunner, group: Group) -> None:
    with contextlib.suppress(RankError), group.waiting():
        if group.rank == 0:
            group.send(None)
        runner.synchronize()
    runner.cuda_graphs.clear()  # NCCL cannot be destroyed while a graph holds one of its kernels
    group.close()


def _device_of(config: EngineConfig, local_rank: int) -> torch.device:
    """Ranks take consecutive GPUs, from the one that `device` names."""
    first = choose_device(config.device)
    if first.type != "cuda":
        return first
    needed = config.tensor_parallel_size if config.torchrun_rank is None else local_rank + 1
    if first.index + needed > (count := torch.cuda.device_count()):
        raise ConfigError(
            f"tensor_parallel_size needs {needed} GPUs here from {first} on, "
            f"but torch sees {count}",
            "tensor_parallel_size",
        )
    return torch.device("cuda", first.index + local_rank)


@contextlib.contextmanager
def _starting_together(config: EngineConfig, group: Group) -> Iterator[None]:
    """Check that the ranks agree on their settings, and tell them if this one cannot start."""
    try:
        if config.torchrun_rank is not None:
            own = {k: v for k, v in dataclasses.asdict(config).items() if k not in _MAY_DIFFER}
            first = group.exchange(own)[0]
            if different := [name for name in own if own[name] != first.get(name)]:
                raise ConfigError(f"it differs from rank 0 in {', '.join(different)}")
        yield
    except BaseException as error:
        with contextlib.suppress(RuntimeError):  # the store may have gone with rank 0
            group.report_failed_start(error)
        group.close()
        raise
