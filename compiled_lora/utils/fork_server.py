"""Worker processes that are forked from a server, which has done their imports once for all.

The engine itself cannot be forked, with its threads and its GPU. And multiprocessing's children
would run the user's main script again.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import NoReturn, TypeVar

import psutil

_Result = TypeVar("_Result")
_EXIT_SECONDS = 10


class Worker:
    """A handle on one process, for one thread at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Run a function that pickles. If it raises or the process dies, this raises EOFError."""
        try:
            self._connection.send(function)
            result: _Result = self._connection.recv()
        except OSError as error:
            raise EOFError from error
        return result

    def has_died(self) -> bool:
        """For a worker that is idle, and would otherwise be silent."""
        return self._connection.poll()


class ForkServer:
    """Starts the server, without waiting for it. Safe on any thread.

    The server calls `prepare` once, and each worker calls `initialize`. Both must pickle. All the
    processes end by themselves once this one has.
    """

    def __init__(
        self,
        prepare: Callable[[], object],
        initialize: Callable[[], object] = tuple,
        environment: Mapping[str, str] = {},
    ) -> None:
        self._owner = os.getpid()
        self._initialize = initialize
        self._idle: list[Worker] = []
        self._control, theirs = _socket_pair()
        path = os.pathsep.join(map(str, sys.path))
        with Connection(os.dup(self._control.fileno())) as connection:
            connection.send(prepare)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=theirs.fileno(),
                env={**os.environ, **environment, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
                process_group=0,  # which Ctrl-C does not reach, so that a server can still drain
            )

    def is_usable(self) -> bool:
        """Whether it runs, and for us: a fork of this process must not take our replies."""
        return self._owner == os.getpid() and self._process.poll() is None

    @contextlib.contextmanager
    def worker(self) -> Iterator[Worker]:
        """An idle worker or a new one, ready for a call. It is kept unless the block raises."""
        worker = self._take_idle_worker() or self._fork_worker()
        yield worker
        self._idle.append(worker)

    def kill_workers(self) -> None:
        """Kill them, and wait until their memory is free. Calls that are under way then fail."""
        workers = psutil.Process(self._process.pid).children() if self.is_usable() else []
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        psutil.wait_procs(workers, _EXIT_SECONDS)

    def close(self) -> None:
        """Kill all the processes."""
        self.kill_workers()  # while the server can reap them: a container's first process may not
        if self.is_usable():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._control.close()

    def _take_idle_worker(self) -> Worker | None:
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).has_died():
                pass
            return worker
        return None

    def _fork_worker(self) -> Worker:
        ours, theirs = _socket_pair()
        worker = Worker(Connection(ours.detach()))
        try:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            worker.call(self._initialize)
        except (EOFError, OSError) as error:
            raise ChildProcessError("a worker process has not started") from error
        return worker


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
    return pair


def serve() -> None:
    """Fork a worker for each socket that arrives on standard input, until that closes."""
    control = socket.socket(fileno=sys.stdin.fileno())
    with Connection(os.dup(control.fileno())) as connection:
        connection.recv()()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so the kernel reaps the workers
    while received := socket.recv_fds(control, 1, 1)[1]:
        with Connection(received[0]) as connection:
            if os.fork() == 0:
                control.close()
                _answer_calls(connection)


def _answer_calls(connection: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or its own children would have no status
        while True:
            connection.send(connection.recv()())
    finally:
        os._exit(0)
