import gc

import pytest

from compiled_lora import SamplingParams
from compiled_lora.utils.gc_control import gc_paused, gc_paused_for_startup


@pytest.mark.parametrize("paused", [gc_paused, gc_paused_for_startup])
def test_the_collector_is_left_as_it_was_found(paused):
    with paused():
        with paused():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
    with pytest.raises(KeyError), paused():
        raise KeyError
    assert gc.isenabled()
    assert not gc.get_freeze_count()
    gc.freeze()
    try:
        with paused():
            pass
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()


def test_a_pause_that_ends_as_another_begins_leaves_the_collector_on(monkeypatch):
    def as_another_thread_ends_its_pause():
        gc.enable()
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", as_another_thread_ends_its_pause)
        with gc_paused():
            pass
    assert gc.isenabled()


def test_steady_steps_cause_hardly_a_collection(eager):
    requests, steps = 256, 20
    engine = eager(max_num_seqs=requests, max_num_batched_tokens=requests).llm_engine
    params = SamplingParams(temperature=0, max_tokens=2 * steps, ignore_eos=True)
    for index in range(requests):
        engine.add_request(str(index), {"prompt_token_ids": [5]}, params)

    def collections_after(steps):
        for _ in range(steps):
            engine.advance()
        return sum(generation["collections"] for generation in gc.get_stats())

    before = collections_after(3)
    assert collections_after(steps) - before < steps / 5
