"""The watchdog stops the ranks on its own thread, so the caller must not overtake it."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from compiled_lora import RankError
from compiled_lora.distributed.group import Group, Place


class SlowToStop:
    def __init__(self):
        self.dead, self.calls, self.stopping = [], [], threading.Event()

    def deaths(self):
        return self.dead

    def stop(self, grace_seconds):
        self.calls.append("begin")
        self.stopping.set()
        time.sleep(0.3)
        self.calls.append("end")

    def remove_store(self):
        self.calls.append("remove")


@pytest.fixture
def failing():
    workers = SlowToStop()
    group = Group(dist.HashStore(), Place(0, 1, 0, 1), 60, workers)
    group.connect(torch.device("cpu"))

    def lose_a_rank():
        workers.dead = ["rank 1 died"]
        assert workers.stopping.wait(60)

    yield group, lose_a_rank, workers.calls
    group.close()


@pytest.mark.parametrize("moment", ["idle", "step that ends", "step that raises"])
def test_the_error_comes_once_the_ranks_have_stopped(failing, moment):
    group, lose_a_rank, calls = failing

    def go_on():
        if moment == "idle":
            lose_a_rank()
        with group.waiting():
            lose_a_rank()
            if moment == "step that raises":
                raise RuntimeError("connection closed")

    with pytest.raises(RankError, match="rank 1 died; all ranks have stopped"):
        go_on()
    assert calls == ["begin", "end"]


def test_closing_waits_for_the_watchdog(failing):
    group, lose_a_rank, calls = failing
    lose_a_rank()
    group.close()
    assert calls == ["begin", "end", "remove"]
