from compiled_lora import SamplingParams
from compiled_lora.adapters.adapter import Adapter
from compiled_lora.scheduler.sequence import Sequence
from compiled_lora.speculation.policy import DraftPolicy
from tests.scheduler.test_scheduler import mix_of


def seconds(sequences, drafts, depth):
    return 1 + (sequences + drafts) / 50 + 0.1 * depth


def sequence(key):
    return Sequence([1], SamplingParams(), mix_of(Adapter(key, 1, 1, None)), max_model_len=9)


def run(policy, right, steps, *, offers=True):
    """`right` says how many drafts of each sequence are right. Returns each step's lengths."""
    history = []
    for _ in range(steps):
        policy.count_step()
        history.append(policy.draft_lengths(list(right), 1000))
        for (each, most), count in zip(right.items(), history[-1], strict=True):
            if count:
                each.draft_token_ids = [0] * count * offers
                policy.record_offer(each)
                policy.record_verdict(each, min(len(each.draft_token_ids), most))
    return history


def test_each_adapter_drafts_as_far_as_it_is_accepted():
    right = {sequence(b"good"): 4, sequence(b"bad"): 0}
    history = run(DraftPolicy(4, seconds), right, 300)[100:]
    assert {good for good, _ in history} == {4}
    assert sum(bad for _, bad in history) < len(history) / 2


def test_drafting_that_has_stopped_resumes_once_it_pays():
    policy, only = DraftPolicy(4, seconds), sequence(b"a")
    assert run(policy, {only: 0}, 300)[100:].count([0]) > 160
    assert run(policy, {only: 4}, 200)[-1] == [4]


def test_a_lookup_that_finds_nothing_is_tried_less():
    assert run(DraftPolicy(4, seconds), {sequence(b"a"): 4}, 300, offers=False).count([0]) > 150


def test_larger_batches_draft_less_and_at_last_not_at_all():
    policy, one = DraftPolicy(8, seconds), sequence(b"a")
    lengths = [policy.draft_lengths([one] * size, 10**4)[0] for size in (1, 16, 64, 256)]
    assert lengths == sorted(set(lengths), reverse=True)
    assert lengths[-1] == 0


def test_free_drafts_share_the_room_evenly():
    assert DraftPolicy(4, None).draft_lengths([sequence(b"a"), sequence(b"b")], 4) == [2, 2]
