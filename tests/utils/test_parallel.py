"""Work that is spread over the process's helper threads."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from compiled_lora.utils import parallel
from compiled_lora.utils.parallel import parallel_map
from tests.processes import run_python


def on_two_threads(function):
    """What a function gives on this thread and on a helper, by whether it was this one."""
    barrier, caller = threading.Barrier(2), threading.current_thread()

    def call(_):
        barrier.wait(10)
        is_caller = threading.current_thread() is caller
        return is_caller, function(is_caller)

    return dict(parallel_map(call, range(2)))


def test_results_are_in_the_order_of_the_items():
    delays = [0.02, 0, 0.01, 0, 0]
    assert parallel_map(lambda delay: time.sleep(delay) or delay, delays) == delays
    assert parallel_map(str, []) == []


@pytest.mark.parametrize("caller_fails", [False, True])
def test_a_failure_is_raised_once_every_other_call_has_ended(caller_fails):
    ended = []

    def call(is_caller):
        if is_caller == caller_fails:
            raise IndexError("its own")
        time.sleep(0.05)
        ended.append(True)

    with pytest.raises(IndexError, match="its own"):
        on_two_threads(call)
    assert ended


def test_a_caller_does_not_wait_for_helpers_that_another_has_taken():
    num_threads = parallel._num_helpers + 1  # noqa: SLF001
    all_taken, may_end = threading.Barrier(num_threads + 1), threading.Event()

    def block(_):
        all_taken.wait(10)
        return may_end.wait(10)

    with ThreadPoolExecutor(1) as other:
        slow = other.submit(parallel_map, block, range(num_threads))
        all_taken.wait(10)
        assert parallel_map(abs, [-1, -2, -3]) == [1, 2, 3]
        may_end.set()
        assert all(slow.result())


def test_torch_keeps_to_one_thread_in_a_call_and_nowhere_else():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert on_two_threads(lambda _: torch.get_num_threads()) == {True: 1, False: 1}
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)


def use_helpers_across_a_fork():
    on_two_threads(bool)
    if not (child := os.fork()):
        code = 1
        try:
            signal.alarm(30)
            on_two_threads(bool)
            code = 0
        finally:
            os._exit(code)
    print("status", os.waitpid(child, 0)[1])


def test_a_forked_child_has_helpers_of_its_own():
    # In a new process: one that has held many engines may be too large to fork.
    code = f"from {__name__} import use_helpers_across_a_fork as run; run()"
    assert run_python("-c", code).strip() == "status 0"
