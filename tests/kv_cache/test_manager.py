from array import array

from compiled_lora.kv_cache.manager import KVCacheManager, Paging
from compiled_lora.kv_cache.page_table import PageTable

TOKENS = array("i", range(10))
LONG = array("i", range(40))


def new_manager(num_pages=6, windows=(0,), num_state_slots=0):
    """With pages of 4 tokens, and chunks of at most 4."""
    return KVCacheManager(
        num_pages, Paging(4, windows, 4), num_state_slots, enable_prefix_caching=True
    )


def run(manager, table, *ends):
    """Run a table's tokens up to each of these in turn, from its cached prefix."""
    start = cached = manager.admit(table, ends[-1], ends[0] - 1)
    for end in ends:
        assert manager.allocate_slots(table, start, end)
        manager.commit(table, start, end, end)
        start = end
    return cached


def manager_with(table, num_pages=6):
    """After this table has filled two pages and ended."""
    manager = new_manager(num_pages)
    assert run(manager, table, 10) == 0
    manager.free(table)
    return manager


def cached_length(manager, tokens):
    table = PageTable(tokens)
    length = manager.admit(table, len(tokens), len(tokens) - 1)
    manager.free(table)
    return length


def test_a_prefix_is_found_up_to_the_first_page_with_other_tokens_or_another_salt():
    with_long_rope = PageTable(TOKENS)
    with_long_rope.salt_every_page(b"long")
    for table, expected in (
        (PageTable(TOKENS), 8),
        (PageTable(TOKENS[:5] + TOKENS[:5]), 4),
        (PageTable(TOKENS, b"adapter"), 0),
        (PageTable(TOKENS, b"adapter", salted_from=4), 4),
        (with_long_rope, 0),
    ):
        assert manager_with(PageTable(TOKENS)).admit(table, 10, 9) == expected


def test_what_does_not_fit_changes_nothing():
    manager, table = manager_with(PageTable(TOKENS), num_pages=3), PageTable(TOKENS)
    assert manager.admit(table, 13, 9) is None
    assert manager.admit(table, 10, 7) == 4
    assert not manager.allocate_slots(table, 4, 13)
    assert list(table.pages) == [1]


def test_a_draft_model_fills_a_shared_page_once_until_it_is_reused():
    manager, first, second = (
        manager_with(PageTable(TOKENS), 3),
        PageTable(TOKENS),
        PageTable(TOKENS),
    )
    assert [manager.admit(table, 8, 8) for table in (first, second)] == [8, 8]
    assert [manager.claim_for_draft(table, 0, 8) for table in (first, second)] == [0, 8]
    manager.free(first)
    manager.free(second)
    other = PageTable(TOKENS, b"other")
    assert manager.allocate_slots(other, 0, 12)
    assert manager.claim_for_draft(other, 4, 12) == 4


def test_a_window_gives_its_pages_back_and_a_prefix_needs_only_its_last():
    manager, table = new_manager(10 + 3, windows=(0, 5)), PageTable(LONG)
    run(manager, table, *range(4, 41, 4))
    assert [sum(map(bool, table.pages[group::2])) for group in (0, 1)] == [10, 2]
    manager.free(table)
    assert cached_length(manager, LONG) == 36
    assert cached_length(manager, LONG[:20]) == 0, "the window's pages there have been reused"


def test_state_is_resumed_from_a_snapshot_and_one_is_taken_where_prompts_part():
    manager = new_manager(40, num_state_slots=8)
    prompts = [LONG[:9] + array("i", [ending] * 10) for ending in (50, 51, 52)]
    for prompt, expected in zip(prompts, (0, 0, 8), strict=True):
        table = PageTable(prompt)
        assert run(manager, table, 19) == expected
        manager.free(table)
    assert [cached_length(manager, prompt) for prompt in prompts] == [16] * 3


def test_a_second_answer_waits_a_step_for_the_first_ones_snapshot():
    manager, first = new_manager(num_state_slots=4), PageTable(tokens := TOKENS[:])
    run(manager, first, 10)
    assert manager.admit(PageTable(TOKENS), 10, 9) is None
    tokens.append(7)
    manager.commit(first, 10, 11, 11)
    assert manager.admit(PageTable(TOKENS), 10, 9) == 8


def test_an_answer_keeps_only_its_newest_snapshot():
    manager, table = new_manager(20, num_state_slots=8), PageTable(tokens := LONG[:6])
    tokens.extend(LONG[6:])
    run(manager, table, *range(6, 19))
    manager.free(table)
    assert [cached_length(manager, LONG[:n]) for n in (15, 20)] == [4, 16]


def test_what_may_be_wrong_is_forgotten_with_its_snapshots():
    manager, table = new_manager(num_state_slots=4), PageTable(TOKENS)
    run(manager, table, 9, 10)
    manager.unpublish(table)
    manager.free(table)
    assert cached_length(manager, TOKENS) == 0
    assert manager.usage == 0
