"""Gives decoding sequences their drafts, out of the rows and pages that a step has left over."""

from collections.abc import Sequence as Items

from ..step import Context, Limits, Proposer
from .draft_policy import DraftPolicy
from .pages import PagePool
from .sequence import Sequence


class Speculation:
    def __init__(self, proposer: Proposer, policy: DraftPolicy, limits: Limits) -> None:
        self._proposer, self._policy, self._limits = proposer, policy, limits

    def would_draft(self, running: Items[Sequence]) -> bool:
        decoding = [s for s in running if len(s.tokens) > s.prompt_length]
        lengths = self._policy.lengths(decoding, self._limits.step_samples - len(decoding))
        return any(min(n, self._most(s)) > 0 for s, n in zip(decoding, lengths, strict=True))

    def draft(
        self, decoding: Items[Sequence], sequences: int, spare_rows: int, pages: PagePool
    ) -> None:
        """`decoding` have run all but their last token, which the step being planned holds."""
        self._policy.count_step()
        if not decoding:
            return
        room = min(spare_rows, self._limits.step_samples - sequences)
        contexts = {
            sequence: context
            for sequence, count in zip(decoding, self._policy.lengths(decoding, room), strict=True)
            if count and (context := self._context(sequence, count, pages))
        }
        drafts = self._proposer.propose(list(contexts.values())) if contexts else ()
        for sequence, draft in zip(contexts, drafts, strict=True):
            sequence.take_draft(draft)
            self._policy.note_offer(sequence)

    def settle(self, sequence: Sequence, accepted: int) -> None:
        self._policy.note_verdict(sequence, accepted)
        sequence.end_draft(accepted)

    def _most(self, sequence: Sequence) -> int:
        """The step yields one token more than it accepts."""
        return min(sequence.max_length - 1, self._proposer.longest) - len(sequence.tokens)

    def _context(self, sequence: Sequence, count: int, pages: PagePool) -> Context | None:
        """Drafts take only pages that are free: nobody is preempted for a guess."""
        size, length = self._limits.page_size, len(sequence.tokens)
        within_reach = (len(sequence.pages) + pages.available) * size - length
        if (count := min(count, self._most(sequence), within_reach)) <= 0:
            return None
        while len(sequence.pages) * size < length + count:
            sequence.pages.append(pages.allocate())
        # The proposer's cache has the same pages, so a shared prefix is shared there too.
        # It fills each page in the order of the contexts, but runs all their last tokens last.
        cached = sequence.proposer_cached
        for index in range(cached // size, (length - 2) // size):
            if not pages.claim_for_proposer(sequence.pages[index]) and index == cached // size:
                cached = (index + 1) * size
        return Context(sequence.tokens, sequence.pages[:], cached, count)
