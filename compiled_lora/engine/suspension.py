"""Pause and sleep: when an engine may step, and what becomes of its requests while it may not.

| State | Steps | A new request |
|---|---|---|
| Running | Yes | Is scheduled |
| Running, with a change that waits for the open requests | Yes | Is held |
| Paused, asleep or not | No | Is held |
| Asleep, and not paused | No | Is refused |
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Final, Literal, NamedTuple, TypeAlias, get_args

from ..errors import AsleepError, RequestError, quote
from ..utils.checks import Checker

if TYPE_CHECKING:
    from .core import EngineCore
    from .request_state import RequestState

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]
"""Whether the open requests end at once, run to their ends first, or stand still."""

MEMORY_TAGS: Final = frozenset({"weights", "kv_cache"})

_Emit: TypeAlias = Callable[[Sequence["RequestState"]], None]
"""Is given the requests that a change has advanced or ended."""

_check = Checker(RequestError)


class Change(NamedTuple):
    """A checked call that changes the state."""

    apply: Callable[[], None]
    mode: PauseMode = "keep"


class Suspension:
    """Makes changes of state in the order in which they come, each with no step in flight.

    Any thread may read the state, and build a `Change`. The rest is for the thread that steps.
    """

    def __init__(self, core: "EngineCore") -> None:
        self.is_paused = False
        self.is_running = True
        """Neither paused nor asleep."""
        self.pending: deque[tuple[Change, Future[None]]] = deque()
        self._core = core
        self._sleeping_tags: frozenset[str] = frozenset()

    @property
    def is_sleeping(self) -> bool:
        return bool(self._sleeping_tags)

    def check_takes_requests(self) -> None:
        if self.is_sleeping and not self.is_paused:
            missing = " and ".join(sorted(self._sleeping_tags))
            raise AsleepError(f"the engine is asleep, without its {missing}: call wake_up first")

    # The changes. Each raises RequestError at once for a bad argument.

    def pause(self, mode: PauseMode, clear_cache: bool) -> Change:
        _check.flag("clear_cache", clear_cache)
        return Change(functools.partial(self._pause, clear_cache), _checked_mode(mode))

    def resume(self) -> Change:
        return Change(self._resume)

    def sleep(self, level: int, mode: PauseMode) -> Change:
        if not self._core.config.enable_sleep_mode:
            message = "sleep needs enable_sleep_mode=True (--enable-sleep-mode)"
            raise RequestError(message, "enable_sleep_mode")
        _check.integer("level", level)
        if level != 1:
            reason = "level 1 keeps the weights on the host, and no others can be sent"
            raise RequestError(f"sleep level {quote(level)} is not supported: {reason}", "level")
        return Change(self._sleep, _checked_mode(mode))

    def wake_up(self, tags: Iterable[str] | None) -> Change:
        given = _check.items("tags", tags, "a list of names")
        if unknown := [tag for tag in given if not isinstance(tag, str) or tag not in MEMORY_TAGS]:
            message = f"tags may hold 'weights' and 'kv_cache', not {quote(unknown[0])}"
            raise RequestError(message, "tags")
        return Change(functools.partial(self._wake_up, frozenset(map(str, given)) or MEMORY_TAGS))

    def reset_prefix_cache(self) -> Change:
        return Change(self._core.clear_kv_cache)

    # For the thread that steps.

    def submit(self, requests: Sequence["RequestState"]) -> None:
        """Have requests scheduled, now or once the engine runs again."""
        if self.is_running and not self.pending:
            self._core.submit(requests)
        else:
            self._core.hold(requests)

    def add(self, change: Change, done: "Future[None]", emit: _Emit) -> None:
        """Queue a change. An abort does not wait its turn, so it can cut a "wait" short."""
        self.pending.append((change, done))
        if change.mode == "abort":
            aborted = self._core.scheduled_requests()
            self._core.abort(aborted)
            emit(aborted)
        self.advance(emit)

    def advance(self, emit: _Emit) -> None:
        """Make the changes that need wait no longer. It fails as a step does."""
        while self.pending:
            change, done = self.pending[0]
            if change.mode == "wait" and self.is_running and self._core.has_requests:
                return
            self.pending.popleft()
            try:
                emit(self._core.finish_step())
                self._apply(change, done)
            except BaseException as error:
                done.set_exception(error)
                raise
        if self.is_running:
            self._core.submit_held()

    def close(self) -> None:
        """Fail the changes that still wait."""
        while self.pending:
            _, done = self.pending.popleft()
            done.set_exception(RequestError("the engine is closed"))

    def _apply(self, change: Change, done: "Future[None]") -> None:
        """A change that fails is its caller's concern, and ends no request."""
        try:
            change.apply()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)
        finally:
            self.is_running = not (self.is_paused or self.is_sleeping)

    def _pause(self, clear_cache: bool) -> None:
        self.is_paused = True
        if clear_cache:
            self._core.clear_kv_cache()

    def _resume(self) -> None:
        self.is_paused = False

    def _sleep(self) -> None:
        if not (awake := MEMORY_TAGS - self._sleeping_tags):
            return
        self._sleeping_tags = MEMORY_TAGS
        try:
            self._core.sleep()
        except BaseException:
            self._wake_up(awake)  # it may have freed some of the memory
            raise

    def _wake_up(self, tags: Collection[str]) -> None:
        if waking := self._sleeping_tags.intersection(tags):
            self._core.wake_up(waking, still_asleep=self._sleeping_tags - waking)
            self._sleeping_tags -= waking


def _checked_mode(mode: PauseMode) -> PauseMode:
    if not isinstance(mode, str) or mode not in get_args(PauseMode):
        raise RequestError(f"mode must be 'abort', 'wait' or 'keep', not {quote(mode)}", "mode")
    return mode
