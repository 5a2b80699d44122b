"""What the engine's core asks of its devices."""

import contextlib
from collections.abc import Callable, Collection

from ..model.device import on_device
from ..scheduler.plan import Bitmasks, PendingResult, StepPlan
from .startup import Started


class Executor:
    """Runs the engine's plans on one device. `distributed.executor` extends it to several."""

    def __init__(self, started: Started) -> None:
        self.runner = started.runner
        self.draft_runner = started.draft_runner
        self.targets = started.targets
        self.eos_token_ids = started.eos_token_ids
        self.image_refusal = started.image_refusal
        self._memory = started.memory

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """Call `execute`, and run the draft model, inside this."""
        return on_device(self.runner.decoder.device)

    def execute(self, plan: StepPlan) -> PendingResult:
        """Launch a step, and return without waiting for it."""
        return self.execute_model(plan)({})

    def execute_model(self, plan: StepPlan) -> Callable[[Bitmasks], PendingResult]:
        """Launch a step up to its logits. What this returns must be called to launch the rest."""
        sample = self.runner.execute_model(plan)
        if plan.forks and self.draft_runner:  # whose pages may hold the target's hidden states
            self.draft_runner.fork_copier.copy(plan.forks)
        return sample

    def capture_remaining_graphs(self) -> None:
        """Capture now what steps would otherwise capture as they need it."""
        with self.on_device():
            for runner in filter(None, (self.runner, self.draft_runner)):
                runner.capture_remaining_graphs()

    def finish_uploads(self) -> None:
        """Wait for the adapters that are on their way to the device."""
        self.runner.pool.finish_uploads()

    def sleep(self) -> None:
        """Give the device's memory back. All but the weights lose their contents."""
        self.finish_uploads()
        self.runner.pool.forget_selection()
        if self.runner.images:
            self.runner.images.clear()
        with self.on_device():
            self._memory.sleep()

    def wake_up(self, tags: Collection[str]) -> None:
        """Take back "weights", "kv_cache" or both. It may be retried after an OutOfMemoryError."""
        with self.on_device():
            self._memory.wake_up(tags)

    def check_ranks(self) -> None:
        """Raise if another rank has died. It leaves the device alone, which others may be using."""

    def check_health(self) -> None:
        """Wait for the device, and raise if no step can ever run again."""
        self.runner.synchronize()

    def close(self) -> None:
        """Wait until the device is done with the memory that is about to be freed."""
        self.runner.synchronize()
