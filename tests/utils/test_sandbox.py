import os
import signal
import socket
import sys

import psutil
import pytest

from compiled_lora.utils.sandbox import Sandbox, SandboxError


def own_pid_or_die_of(signal_number):
    if signal_number:
        os.kill(os.getpid(), signal_number)
    return os.getpid()


def test_it_outlives_its_processes_and_they_do_not_outlive_it():
    sandbox = Sandbox(own_pid_or_die_of)
    first = sandbox.call(0, program=0, max_seconds=60)
    assert sandbox.call(0, program=0, max_seconds=60) == first != os.getpid()
    with pytest.raises(SandboxError, match="too deep"):
        sandbox.call(signal.SIGSEGV, program=0, max_seconds=60)
    worker = psutil.Process(sandbox.call(0, program=0, max_seconds=60))
    server = worker.parent()
    for process in (worker, server):
        process.kill()
        process.wait(10)
        worker = psutil.Process(sandbox.call(0, program=0, max_seconds=60))
    last_server = worker.parent()
    assert last_server != server
    sandbox.close()
    assert not last_server.is_running()
    assert not worker.is_running() or worker.wait(10) is None


def test_a_programs_own_settings_do_not_reach_it(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    sandbox = Sandbox(own_pid_or_die_of)
    socket.setdefaulttimeout(60)
    try:
        assert sandbox.call(0, program=0, max_seconds=60) != os.getpid()
    finally:
        socket.setdefaulttimeout(None)
        sandbox.close()
