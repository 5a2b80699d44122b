"""Gives decoding sequences their drafts, out of the rows and pages that a step has left over."""

from ..api.stats import Acceptance
from ..kv_cache.manager import KVCacheManager
from ..scheduler.limits import Limits
from ..scheduler.sequence import Sequence
from .policy import DraftPolicy
from .proposer import DraftRequest, Proposer


class Speculator:
    """The scheduler's `Drafter`: it asks the policy how far to draft, and the proposer what."""

    def __init__(self, proposer: Proposer, policy: DraftPolicy, limits: Limits) -> None:
        self.proposer = proposer
        self._policy = policy
        self._max_num_samples = limits.max_num_samples
        self._max_short_length = limits.max_short_length

    def would_draft(self, running: list[Sequence]) -> bool:
        decoding = [s for s in running if len(s.token_ids) > s.num_prompt_tokens]
        lengths = self._policy.draft_lengths(decoding, self._max_num_samples - len(decoding))
        return any(min(n, self._max_drafts(s)) > 0 for s, n in zip(decoding, lengths, strict=True))

    def draft(
        self, decoding: list[Sequence], num_seqs: int, spare_rows: int, kv_cache: KVCacheManager
    ) -> None:
        self._policy.count_step()
        if not decoding:
            return
        room = min(spare_rows, self._max_num_samples - num_seqs)
        lengths = self._policy.draft_lengths(decoding, room)
        requests = {
            sequence: request
            for sequence, length in zip(decoding, lengths, strict=True)
            if length and (request := self._request(sequence, length, kv_cache))
        }
        drafts = self.proposer.propose(list(requests.values())) if requests else ()
        for sequence, draft in zip(requests, drafts, strict=True):
            sequence.set_drafts(draft.token_ids)
            sequence.num_proposer_tokens = draft.num_computed_tokens
            if not sequence.draft_token_ids:  # so there will be no `settle`
                sequence.num_proposer_tokens = min(
                    draft.num_computed_tokens, len(sequence.token_ids)
                )
            self._policy.record_offer(sequence)

    def settle(self, sequence: Sequence, num_accepted: int) -> None:
        self._policy.record_verdict(sequence, num_accepted)
        sequence.acceptance += Acceptance(1, len(sequence.draft_token_ids), num_accepted)
        sequence.num_proposer_tokens = min(
            sequence.num_proposer_tokens, sequence.num_computed_tokens
        )
        sequence.draft_token_ids = []

    def _max_drafts(self, sequence: Sequence) -> int:
        """What the sequence has room for, since a step yields one token more than it accepts."""
        max_length = min(sequence.max_length - 1, self.proposer.max_model_len)
        if self._max_short_length and not sequence.uses_long_rope:
            max_length = min(max_length, self._max_short_length)
        return max_length - len(sequence.token_ids)

    def _request(
        self, sequence: Sequence, wanted: int, kv_cache: KVCacheManager
    ) -> DraftRequest | None:
        """Reserve a sequence's drafts their slots, from free pages: a guess preempts nobody."""
        table = sequence.page_table
        length = len(sequence.token_ids)
        has_state = self.proposer.has_state
        wanted = min(wanted, self._max_drafts(sequence))
        num_drafts = kv_cache.reserve_drafts(table, length, wanted, proposer_has_state=has_state)
        if not num_drafts:
            return None
        pages = kv_cache.draft_pages(table)
        request = DraftRequest(sequence.token_ids, pages, sequence.num_proposer_tokens, num_drafts)
        if has_state:  # which cannot skip what others have filled
            # The first draft's slot is the target's, but the proposer's layers in it are idle.
            scratch_slot = table.states[length + 1]
            return request._replace(kept_slot=table.proposer_slot, scratch_slot=scratch_slot)
        # A proposer fills pages in the order of its requests, but runs all their last tokens last.
        num_computed = kv_cache.claim_for_draft(table, sequence.num_proposer_tokens, length - 2)
        return request._replace(num_computed_tokens=num_computed)
