"""One answer being generated, as the scheduler sees it."""

import itertools
import random
from array import array
from collections import deque
from collections.abc import Collection, Iterable
from typing import Protocol

from ..adapters.adapter import BASE_MODEL, Mix
from ..api.sampling_params import SamplingParams
from ..api.stats import Acceptance
from ..images.processed import ProcessedImage, PromptImages
from ..kv_cache.page_table import PageTable
from .finish import REPETITION, Finish, failure
from .plan import CountRoute, CountUpdate, PromptScore, Sample, TokenLogprobs, placeholder
from .repetition import RepetitionDetector

_NEVER = 2**31 - 1
"""Past every position, and every token id."""
_NO_COUNTS = CountRoute()


class Grammar(Protocol):
    """Limits which tokens may follow those of one answer so far."""

    def bitmasks(self, draft_token_ids: Iterable[int] = ()) -> list[bytes]:
        """Masks for the next token, and for the one after each draft until one is not allowed.

        A mask has a bit for each token, lowest first. One that is empty allows them all.
        """

    def accept(self, token_id: int) -> str | None:
        """Move past a token. Returns the reason, if the answer cannot go on."""


class Sequence:
    """A prompt and the tokens that follow it. A request has one for each of its `n` answers.

    The scheduler plans a step ahead of the results, so the last of `token_ids` may be placeholders
    for samples that are still on the device. The tokens before those are *known*.
    """

    def __init__(
        self,
        prompt_token_ids: Iterable[int],
        params: SamplingParams,
        mix: Mix = BASE_MODEL,
        *,
        max_model_len: int,
        eos_token_ids: Collection[int] = (),
        seed: int = 0,
        grammar: Grammar | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        images: PromptImages | None = None,
    ) -> None:
        self.token_ids = array("i", prompt_token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.num_placeholders = 0
        self.params = params
        self.priority = priority
        """Lower is admitted first."""
        self.max_length = min(
            max_model_len, self.num_prompt_tokens + (params.max_tokens or max_model_len)
        )
        self.newest_logprobs: TokenLogprobs | None = None
        """Of its last known token. Keeping more would bring full garbage collections on."""
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.finish: Finish | None = None
        self.unstarted_answers: Collection[Sequence] = ()
        """Those of its request that still wait for their first turn, in order. It may be one."""

        self.mix = mix
        self.adapted_from = _last_occurrence(mix.invocation_tokens, self.token_ids)
        """The position from which the adapters apply. Earlier pages are the base model's."""
        salt = mix.fingerprint() + self.adapted_from.to_bytes(4) if mix else b""
        self.page_table = PageTable(self.token_ids, salt, self.adapted_from)
        self._cache_salt = b"" if cache_salt is None else f"salt {cache_salt!a}".encode()
        if self._cache_salt:
            self.page_table.salt_every_page(self._cache_salt)
        self.images = images
        self._tower_salt = mix.for_tower().fingerprint() if images else b""
        for placed in images.images if images else ():
            self.page_table.salt_range(placed.extent, placed.image.content_hash)

        self.uses_long_rope = False
        self.is_pooled = False
        """Whether it is a `PoolingSequence`."""

        self.num_computed_tokens = 0
        """Tokens that are in the KV cache, or will be once the launched steps have run."""
        self.num_cached_tokens: int | None = None
        """Prompt tokens that the prefix cache supplied at first admission."""
        self.admitted_at: float | None = None
        """`time.monotonic()` at first admission."""
        self.num_unscored_tokens = 0 if params.prompt_logprobs is None else len(self.token_ids) - 1
        """Prompt tokens whose log-probabilities no plan has asked for yet."""
        self.num_deferrals = 0
        """Steps that have run less of its prompt than they could."""

        self.count_slot: int | None = None
        """While it runs with penalties: where the device counts its tokens."""
        self.num_counted_tokens = 0

        self.draft_token_ids: list[int] = []
        """Guesses at the tokens after the known ones, which the current step verifies."""
        self.num_proposer_tokens = 0
        """`num_computed_tokens`, for a draft model."""
        self.acceptance = Acceptance()

        self.has_grammar = grammar is not None
        self._eos_token_ids = eos_token_ids
        self._grammar = grammar
        self._grammar_failure: Finish | None = None
        """Ends it in place of its next token: the step being planned must still fill its pages."""
        self._draft_bitmasks: list[bytes] = []
        detection = params.repetition_detection
        self._repetitions = None
        if detection and detection.max_pattern_size:
            self._repetitions = RepetitionDetector(detection)
        self._random = None if params.is_greedy else random.Random(seed % 2**64)
        self._uniforms: deque[float] = deque()
        """For the tokens after the known ones. A position has the same with drafts or without."""

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) - self.num_placeholders

    @property
    def max_cached_tokens(self) -> int:
        """A token must run to give logits: the last for a sample, and all for prompt scores."""
        return 0 if self.num_unscored_tokens else self.num_known_tokens - 1

    @property
    def is_decoding(self) -> bool:
        """Whether it has only to run the token that it last generated, and that one is known."""
        return (
            not self.num_placeholders
            and self.num_prompt_tokens < len(self.token_ids) == self.num_computed_tokens + 1
        )

    @property
    def awaits_result(self) -> bool:
        """Whether its placeholder is its last token, or settles drafts."""
        is_undecided = self.num_placeholders and self.draft_token_ids
        return len(self.token_ids) >= self.max_length or bool(is_undecided)

    @property
    def has_masks(self) -> bool:
        """Whether any token may be ruled out for it."""
        return bool(self._grammar or self.params.min_tokens)

    def feature_key(self, image: ProcessedImage) -> bytes:
        """Names one of its images' features, which other sequences may share."""
        return image.content_hash + self._tower_salt

    def switch_to_long_rope(self) -> None:
        """Have every position computed with longrope's long factors. It must not be running."""
        self.uses_long_rope = True
        self.page_table.salt_every_page(b"long rope" + self._cache_salt)

    def set_drafts(self, token_ids: Iterable[int]) -> None:
        """Keep these guesses, up to the first that could not be drawn."""
        vocab_size = self.mix.vocab_size or _NEVER
        self.draft_token_ids = list(itertools.takewhile(lambda t: t < vocab_size, token_ids))
        if self._grammar:
            self._draft_bitmasks = self._bitmasks()
            del self.draft_token_ids[len(self._draft_bitmasks) - 1 :]

    def request_count_update(self) -> CountUpdate | None:
        """Ask for its slot to take in the tokens that it lacks, if its next sample does not.

        That adds the answer's newest token, which may be a placeholder.
        """
        assert self.count_slot is not None
        start = self.num_counted_tokens
        end = self.num_counted_tokens = max(len(self.token_ids) - 1, self.num_prompt_tokens)
        if start == end:
            return None
        prompt = self.token_ids[start : self.num_prompt_tokens]
        output = self.token_ids[max(start, self.num_prompt_tokens) : end]
        return CountUpdate(self.count_slot, prompt, output, self.mix.vocab_size or 0)

    def request_samples(self, row: int, sample_index: int) -> list[Sample]:
        """Ask for the next token as a plan's `sample_index`, and for the one after each draft."""
        samples = [self._sample(row, 0)]
        if self.draft_token_ids:
            samples += [self._sample(row + n, n) for n in range(1, len(self.draft_token_ids) + 1)]
        elif self.count_slot is not None:
            self.num_counted_tokens = len(self.token_ids)
        self.token_ids.append(placeholder(sample_index))
        self.num_placeholders += 1
        return samples

    def take_bitmasks(self) -> list[bytes]:
        """The grammar's mask for each of its newest samples. All earlier tokens must be known."""
        bitmasks = self._draft_bitmasks or self._bitmasks()
        self._draft_bitmasks = []
        return bitmasks

    def request_prompt_score(self, row_of_position_zero: int) -> PromptScore | None:
        """Ask for the log-probabilities of the prompt tokens that computed positions predict."""
        first = self.num_prompt_tokens - self.num_unscored_tokens
        wanted = self.token_ids[first : min(self.num_computed_tokens + 1, self.num_prompt_tokens)]
        if not wanted:
            return None
        self.num_unscored_tokens -= len(wanted)
        num_logprobs = self.params.prompt_logprobs or 0
        return PromptScore(row_of_position_zero + first - 1, wanted, num_logprobs)

    def check_token(self, token_id: int) -> Finish | None:
        """Move the grammar past a sample. Returns the error, if the answer cannot have it."""
        if self._grammar is None or self._grammar_failure:
            return self._grammar_failure
        try:
            reason = self._grammar.accept(token_id)
        except Exception as error:
            return failure("the grammar", error)
        return Finish("error", reason, is_user_error=True) if reason else None

    def append_token(self, token_id: int) -> Finish | None:
        """Put a sample in its placeholder's place. Returns why, if that ends the sequence."""
        position = self.num_known_tokens
        self.token_ids[position] = token_id
        self.num_placeholders -= 1
        if self._random:
            self._uniforms.popleft()
        if token_id in self._eos_token_ids and not self.params.ignore_eos:
            return Finish("stop")
        if token_id in (self.params.stop_token_ids or ()):
            return Finish("stop", token_id)
        if position + 1 >= self.max_length:
            return Finish("length")
        if self._repetitions and self._repetitions.add(token_id):
            is_long_enough = position + 1 - self.num_prompt_tokens >= self.params.min_tokens
            return REPETITION if is_long_enough else None
        return None

    def accept_draft(self) -> None:
        """Count the newest token as computed, since it was drafted, and await the sample after."""
        self.num_computed_tokens += 1
        self.token_ids.append(placeholder(0))
        self.num_placeholders += 1

    def rewind(self) -> None:
        """Forget what steps in flight were asked for. Asked again, they draw the same tokens."""
        del self.token_ids[self.num_known_tokens :]
        self.num_placeholders = 0
        self.draft_token_ids = []
        self._draft_bitmasks = []
        if self.params.prompt_logprobs is not None:
            self.num_unscored_tokens = self.num_prompt_tokens - 1 - len(self.prompt_logprobs)

    def _bitmasks(self) -> list[bytes]:
        """The grammar's masks, or one that is empty, and so masks nothing, if it fails."""
        assert self._grammar is not None
        try:
            return self._grammar.bitmasks(self.draft_token_ids)
        except Exception as error:
            self._grammar_failure = failure("the grammar", error)
            return [b""]

    def _sample(self, row: int, num_drafts: int) -> Sample:
        """The sample as it would be, were the first `num_drafts` drafts right."""
        params = self.params
        uniform = 0.0
        if self._random:
            ahead = self.num_placeholders + num_drafts
            if len(self._uniforms) == ahead:
                self._uniforms.append(self._random.random())
            uniform = self._uniforms[ahead]
        banned: tuple[int, ...] = ()
        if len(self.token_ids) + num_drafts - self.num_prompt_tokens < params.min_tokens:
            banned = (*self._eos_token_ids, *(params.stop_token_ids or ()))
        counts = _NO_COUNTS
        if self.count_slot is not None:
            num_uncounted = len(self.token_ids) - self.num_counted_tokens + num_drafts
            # The samples of drafts read one slot at once, so none of them may change it.
            counts = CountRoute(self.count_slot, num_uncounted, is_saved=not self.draft_token_ids)
        return Sample(row, params, uniform, banned, counts)


def _last_occurrence(invocation: tuple[int, ...], prompt: "array[int]") -> int:
    """Where an activated LoRA starts: 0 without an invocation, never if the prompt lacks it."""
    if not invocation:
        return 0
    wanted = array("i", invocation)
    starts = range(len(prompt) - len(wanted), -1, -1)
    return next((at for at in starts if prompt[at : at + len(wanted)] == wanted), _NEVER)
