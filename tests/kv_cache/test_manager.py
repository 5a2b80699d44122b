from array import array

from compiled_lora.kv_cache.manager import KVCacheManager, PageTable

TOKENS = array("i", range(10))


def manager_with(table, num_pages=6):
    """Pages of 4 tokens, after this table has filled two of them and ended."""
    manager = KVCacheManager(num_pages, 4, enable_prefix_caching=True)
    assert manager.admit(table, 10, 9) == 0
    assert manager.allocate_slots(table, 10)
    manager.publish(table, 10)
    manager.free(table)
    return manager


def test_a_prefix_is_found_up_to_the_first_page_with_other_tokens_or_another_salt():
    for table, expected in (
        (PageTable(TOKENS), 8),
        (PageTable(TOKENS[:5] + TOKENS[:5]), 4),
        (PageTable(TOKENS, b"adapter"), 0),
        (PageTable(TOKENS, b"adapter", salted_from=4), 4),
    ):
        assert manager_with(PageTable(TOKENS)).admit(table, 10, 9) == expected


def test_what_does_not_fit_changes_nothing():
    manager, table = manager_with(PageTable(TOKENS), num_pages=3), PageTable(TOKENS)
    assert manager.admit(table, 13, 9) is None
    assert manager.admit(table, 10, 7) == 4
    assert manager.max_tokens(table) == 12
    assert not manager.allocate_slots(table, 13)
    assert list(table.pages) == [1]


def test_a_draft_model_fills_a_shared_page_once_until_it_is_reused():
    manager, first, second = (
        manager_with(PageTable(TOKENS), 2 + 1),
        PageTable(TOKENS),
        PageTable(TOKENS),
    )
    assert [manager.admit(table, 8, 8) for table in (first, second)] == [8, 8]
    assert [manager.claim_for_draft(table, 0, 8) for table in (first, second)] == [0, 8]
    manager.free(first)
    manager.free(second)
    other = PageTable(TOKENS, b"other")
    assert manager.allocate_slots(other, 12)
    assert manager.claim_for_draft(other, 4, 12) == 4
