"""Runs what users supply in child processes, where a loop or a native crash harms nobody else.

A thread cannot be stopped, and a process can. This bounds a call's time and memory, not its rights.
"""

import functools
import importlib
import os
import pickle
import resource
import signal
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Final, Generic, NamedTuple, TypeVar, cast

import cloudpickle
import psutil

from ..errors import shorten
from .fork_server import ForkServer

MAX_BYTES: Final = 2**29
_MAX_WORKERS = 32
_MAX_WORKERS_FOR_A_PROGRAM = 4
"""So that a program which never ends leaves workers for the others."""
_OUT_OF_MEMORY = f"needs more than its limit of {MAX_BYTES // 2**20} MiB of memory"

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class SandboxError(Exception):
    """A call has raised, crashed or passed a limit. The message says which."""


class _Reply(NamedTuple):
    """What a call has returned, or else raised."""

    value: object = None
    error: str | None = None


class Sandbox(Generic[_Argument, _Result]):
    """Calls one module-level function in worker processes. Safe on any thread.

    A fork server imports the function's module once, so a worker that is killed costs little.
    """

    def __init__(self, function: Callable[[_Argument], _Result]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._server: ForkServer | None = None
        self._places = threading.Semaphore(_MAX_WORKERS)
        self._places_by_program: weakref.WeakValueDictionary[Hashable, threading.Semaphore]
        self._places_by_program = weakref.WeakValueDictionary()

    def start(self) -> ForkServer:
        """Start the fork server, unless it runs, without waiting for it. `call` does this too."""
        with self._lock:
            if self._server is None or not self._server.is_usable():
                load = functools.partial(importlib.import_module, self._function.__module__)
                self._server = ForkServer(load, _limit_resources)
            return self._server

    def call(self, argument: _Argument, *, program: Hashable, max_seconds: int) -> _Result:
        """The function's result. `program` identifies the user's code that the call runs."""
        try:
            message = cloudpickle.dumps(argument)  # which takes a script's own classes too
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise SandboxError(f"its input is not plain data: {shorten(str(error))}") from error
        with self._lock:
            own_places = self._places_by_program.setdefault(
                program, threading.Semaphore(_MAX_WORKERS_FOR_A_PROGRAM)
            )
        call = functools.partial(_call, self._function, message, max_seconds)
        with own_places, self._places:
            reply = _reply_of(self.start(), call, max_seconds)
        if reply.error is not None:
            raise SandboxError(reply.error)
        return cast(_Result, reply.value)

    def close(self) -> None:
        """End the processes. They also end by themselves once this process has."""
        with self._lock:
            if self._server:
                self._server.close()
            self._server = None


def _reply_of(server: ForkServer, call: Callable[[], _Reply], max_seconds: int) -> _Reply:
    try:
        with server.worker() as worker:
            start = time.monotonic()  # only now, so that imports do not count towards the limit
            return worker.call(call)
    except EOFError:
        if time.monotonic() - start >= max_seconds:
            return _Reply(error=f"it ran past its time limit of {max_seconds} s")
        return _Reply(error=f"it is too deep, or {_OUT_OF_MEMORY}")


def _limit_resources() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # with which the kernel kills, even native code
    os.nice(5)  # the engine's steps come first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limits = [
        psutil.Process().memory_info().vms + MAX_BYTES,
        *resource.getrlimit(resource.RLIMIT_AS),
    ]
    lowest = min(limit for limit in limits if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (lowest, lowest))


def _call(function: Callable[[_Argument], object], message: bytes, max_seconds: int) -> _Reply:
    signal.alarm(max_seconds)
    try:
        return _Reply(function(pickle.loads(message)))
    except MemoryError:
        return _Reply(error=f"it {_OUT_OF_MEMORY}")
    except Exception as error:
        return _Reply(error=shorten(str(error) or type(error).__name__))
    finally:
        signal.alarm(0)
