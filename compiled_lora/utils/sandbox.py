"""Runs what users supply in child processes, where a loop or a native crash harms nobody else.

A thread cannot be stopped, and a process can. This bounds a call's time and memory, not its rights.
"""

import importlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection
from typing import Final, Generic, NamedTuple, NoReturn, TypeVar, cast

import cloudpickle
import psutil

from ..errors import shorten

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
        self._server: _ForkServer | None = None
        self._places = threading.Semaphore(_MAX_WORKERS)
        self._places_by_program: weakref.WeakValueDictionary[Hashable, threading.Semaphore]
        self._places_by_program = weakref.WeakValueDictionary()

    def start(self) -> "_ForkServer":
        """Start the fork server, unless it runs, without waiting for it. `call` does this too."""
        with self._lock:
            if self._server is None or not self._server.is_usable():
                self._server = _ForkServer(self._function.__module__, self._function.__name__)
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
        with own_places, self._places:
            reply = self.start().call(message, max_seconds)
        if reply.error is not None:
            raise SandboxError(reply.error)
        return cast(_Result, reply.value)

    def close(self) -> None:
        """End the processes. They also end by themselves once this process has."""
        with self._lock:
            if self._server:
                self._server.kill()
            self._server = None


class _ForkServer:
    """A handle on the process that forks the workers, and on those that are idle."""

    def __init__(self, module: str, function: str) -> None:
        self._owner = os.getpid()
        self._idle: list[Connection] = []
        self._control, theirs = _socket_pair()
        # Not multiprocessing's, whose children run the user's main script again.
        main = f"from {__name__} import run_fork_server as run; run({module!r}, {function!r})"
        path = os.pathsep.join(map(str, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", main],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
                process_group=0,  # which Ctrl-C does not reach, so that a server can still drain
            )

    def is_usable(self) -> bool:
        """Whether it runs, and for us: a fork of this process must not take our replies."""
        return self._owner == os.getpid() and self._process.poll() is None

    def call(self, message: bytes, max_seconds: int) -> _Reply:
        worker = self._take_idle_worker() or self._fork_worker()
        start = time.monotonic()
        try:
            worker.send((message, max_seconds))
            reply: _Reply = worker.recv()
        except (EOFError, OSError):
            if time.monotonic() - start >= max_seconds:
                return _Reply(error=f"it ran past its time limit of {max_seconds} s")
            return _Reply(error=f"it is too deep, or {_OUT_OF_MEMORY}")
        self._idle.append(worker)
        return reply

    def kill(self) -> None:
        if self.is_usable():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._control.close()

    def _take_idle_worker(self) -> Connection | None:
        try:
            while (worker := self._idle.pop()).poll():  # it has died, or it would be silent
                worker.close()
        except IndexError:
            return None
        return worker

    def _fork_worker(self) -> Connection:
        ours, theirs = _socket_pair()
        worker = Connection(ours.detach())
        try:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            worker.recv()  # it is ready, so the imports do not count towards a call's time
        except (EOFError, ConnectionError) as error:
            raise ChildProcessError("the sandbox's process has not started") from error
        return worker


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
    return pair


def run_fork_server(module: str, name: str) -> None:
    """Fork a worker for each socket that arrives on standard input, until that closes."""
    function = getattr(importlib.import_module(module), name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the workers
    control = socket.socket(fileno=sys.stdin.fileno())
    while received := socket.recv_fds(control, 1, 1)[1]:
        connection = Connection(received[0])
        if os.fork() == 0:
            control.close()
            _run_worker(function, connection)
        connection.close()


def _run_worker(function: Callable[[object], object], connection: Connection) -> NoReturn:
    try:
        _limit_resources()
        connection.send(None)
        while True:
            message, max_seconds = connection.recv()
            signal.alarm(max_seconds)
            reply = _call(function, message)
            signal.alarm(0)
            connection.send(reply)
    finally:
        os._exit(0)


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


def _call(function: Callable[[object], object], message: bytes) -> _Reply:
    try:
        return _Reply(function(pickle.loads(message)))
    except MemoryError:
        return _Reply(error=f"it {_OUT_OF_MEMORY}")
    except Exception as error:
        return _Reply(error=shorten(str(error) or type(error).__name__))
