"""One request on its way through the engine, and the outputs that are made from it."""

import functools
import itertools
from dataclasses import dataclass, field

from ..adapters.accounts import Lease
from ..api.lora_request import parts_of
from ..api.outputs import (
    AnyRequestOutput,
    CompletionDelta,
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestOutput,
    ScoredToken,
)
from ..api.request import Request
from ..model.hf.tokenizer import Tokenizer
from ..scheduler.finish import Finish
from ..scheduler.plan import TokenLogprobs
from ..scheduler.sequence import Sequence
from .detokenizer import Detokenizer, last_shown_token
from .prompts import TokenizedPrompt
from .token_text import token_texts


@dataclass
class _Answer:
    """What has been made of one sequence's tokens, and how much of it deltas have carried."""

    index: int
    detokenizer: Detokenizer | None
    logprobs: list[PositionLogprobs] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    num_sent_tokens: int = 0
    num_sent_characters: int = 0
    has_sent_last: bool = False

    def text(self, start: int = 0) -> str:
        return self.detokenizer.text(start) if self.detokenizer else ""

    def score_next(self, token_ids: list[int]) -> list[ScoredToken]:
        """The log-probabilities of the first tokens that no delta has carried, if there are any."""
        unsent = slice(self.num_sent_tokens, None)
        offsets = self.detokenizer.offsets[unsent] if self.detokenizer else itertools.repeat(0)
        scored = zip(token_ids, self.logprobs[unsent], offsets, strict=False)
        return [ScoredToken(position[own], position, at, own) for own, position, at in scored]


class RequestState:
    """A prepared request: its sequences, their text, and its hold on its adapters.

    Once it has been submitted, only the thread that steps may read or change it, until it ends.
    """

    def __init__(
        self,
        request: Request,
        prompt: TokenizedPrompt,
        sequences: list[Sequence],
        lease: Lease,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.request_id = request.request_id
        self.lora_request = request.lora_request
        self.prompt = prompt
        self.sequences = sequences
        self.lease = lease
        self.finished = False
        """Whether all of its answers have ended, and the engine has let go of it."""
        self.num_output_tokens = 0
        """Over all of its answers."""
        self._params = sequences[0].params
        self._tokenizer = tokenizer if self._params.detokenize else None
        self._texts = None if self._tokenizer is None else token_texts(self._tokenizer)
        self._answers = {
            sequence: _Answer(index, self._new_detokenizer())
            for index, sequence in enumerate(sequences)
        }
        self._with_news: dict[Sequence, None] = {}
        """Those that have gained a token since the last deltas."""
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None

    @property
    def num_cached_tokens(self) -> int:
        return self.sequences[0].num_cached_tokens or 0

    def adapter_names(self) -> set[str | None]:
        """The names of its adapters, or None for the base model."""
        return {part.lora.lora_name for part in parts_of(self.lora_request)} or {None}

    def prompt_text(self) -> str:
        """The prompt as it was given, or else as its tokens spell it."""
        if self._tokenizer is None:
            return self.prompt.text or ""
        return self.prompt.echo(self._tokenizer)

    def read_token(self, sequence: Sequence) -> str | None:
        """Take in a sequence's newest token. Returns the stop string that it completes, if any."""
        answer = self._answers[sequence]
        token_id = sequence.token_ids[sequence.num_known_tokens - 1]
        self.num_output_tokens += 1
        self._with_news[sequence] = None
        if found := sequence.newest_logprobs:
            answer.cumulative_logprob += found.logprob
            answer.logprobs.append(self._position(token_id, found, self._params.logprobs or 0))
        if answer.detokenizer is None:
            return None
        stop = None
        is_stop_token = sequence.finish and sequence.finish.reason == "stop"
        if is_stop_token and not self._params.include_stop_str_in_output:
            answer.detokenizer.skip()  # it is in the ids but not in the text
        else:
            length = sequence.num_known_tokens - sequence.num_prompt_tokens
            stop = answer.detokenizer.add(token_id, may_stop=length > self._params.min_tokens)
        if sequence.finish:
            answer.detokenizer.finish()
        return stop

    def flush_text(self) -> None:
        """Release the text that was held back, once the answers have been cut short."""
        for answer in self._answers.values():
            if answer.detokenizer:
                answer.detokenizer.finish()

    def output(self) -> AnyRequestOutput:
        """The request's output, whole so far. Later steps do not change it."""
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=self._scored_prompt(),
            outputs=list(map(self._completion, self.sequences)),
            finished=self.finished,
            lora_request=self.lora_request,
            num_cached_tokens=self.num_cached_tokens,
        )

    def bare_output(self, finish: Finish) -> AnyRequestOutput:
        """The last output if `output` has failed: every answer is empty, and has this error."""
        answers = [
            CompletionOutput(
                index=index,
                text="",
                token_ids=[],
                cumulative_logprob=None,
                logprobs=None,
                finish_reason=finish.reason,
                stop_reason=finish.stop_reason,
            )
            for index in range(len(self.sequences))
        ]
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=None,
            outputs=answers,
            finished=True,
            lora_request=self.lora_request,
            num_cached_tokens=self.num_cached_tokens,
        )

    def take_deltas(self) -> list[CompletionDelta]:
        """What each answer has gained since the last call."""
        awaits_scores = self._params.prompt_logprobs is not None and self._scored_prompt() is None
        if awaits_scores and not self.finished:
            return []  # since each answer's first delta has them
        deltas = list(map(self._take_delta, self.sequences if self.finished else self._with_news))
        self._with_news.clear()
        return [delta for delta in deltas if delta]

    def _new_detokenizer(self) -> Detokenizer | None:
        if self._texts is None:
            return None
        skip_special = self._params.skip_special_tokens
        context = self.prompt.token_ids if self.prompt.is_continued else ()
        return Detokenizer(
            self._texts,
            skip_special=skip_special,
            stops=self._params.stop or (),
            previous_token_id=last_shown_token(self._texts, context, skip_special=skip_special),
            keeps_stop=self._params.include_stop_str_in_output,
            marker_ids=self.prompt.reply.marker_ids if self.prompt.reply else (),
        )

    def _completion(self, sequence: Sequence) -> CompletionOutput:
        answer = self._answers[sequence]
        has_logprobs = self._params.logprobs is not None
        finish = sequence.finish
        return CompletionOutput(
            index=answer.index,
            text=answer.text(),
            token_ids=_output_token_ids(sequence),
            cumulative_logprob=answer.cumulative_logprob if has_logprobs else None,
            logprobs=list(answer.logprobs) if has_logprobs else None,
            finish_reason=finish.reason if finish else None,
            stop_reason=finish.stop_reason if finish else None,
        )

    def _take_delta(self, sequence: Sequence) -> CompletionDelta | None:
        answer = self._answers[sequence]
        token_ids = _output_token_ids(sequence, start=answer.num_sent_tokens)
        if self._params.logprobs is not None and answer.detokenizer and not sequence.finish:
            # Those whose place in the text is not certain wait, as their text does.
            del token_ids[answer.detokenizer.num_final_offsets - answer.num_sent_tokens :]
        if answer.has_sent_last or not (token_ids or sequence.finish):
            return None
        finish = sequence.finish
        delta = CompletionDelta(
            answer_index=answer.index,
            text=answer.text(answer.num_sent_characters),
            token_ids=token_ids,
            logprobs=answer.score_next(token_ids),
            finish_reason=finish.reason if finish else None,
            stop_reason=finish.stop_reason if finish else None,
            is_user_error=finish.is_user_error if finish else False,
            prompt_logprobs=[] if answer.num_sent_tokens else self._scored_prompt_tokens,
            num_cached_tokens=self.num_cached_tokens,
        )
        answer.num_sent_tokens += len(token_ids)
        answer.num_sent_characters += len(delta.text)
        answer.has_sent_last = finish is not None
        return delta

    def _scored_prompt(self) -> list[PositionLogprobs | None] | None:
        """The prompt's log-probabilities, if they were asked for and have all come."""
        first = self.sequences[0]
        count = self._params.prompt_logprobs
        has_come = first.num_known_tokens > first.num_prompt_tokens
        if count is not None and has_come and self._prompt_logprobs is None:
            scored = zip(self.prompt.token_ids[1:], first.prompt_logprobs, strict=True)
            self._prompt_logprobs = [
                None,
                *(self._position(t, found, count) for t, found in scored),
            ]
        return self._prompt_logprobs

    @functools.cached_property
    def _scored_prompt_tokens(self) -> list[ScoredToken]:
        if (positions := self._scored_prompt()) is None:
            return []
        tokenizer = self._tokenizer
        offsets = itertools.repeat(0) if tokenizer is None else self.prompt.text_offsets(tokenizer)
        scored = zip(self.prompt.token_ids, positions, offsets, strict=False)
        return [
            ScoredToken(found[own] if found else self._logprob(own, 0, 0), found or {}, at, own)
            for own, found, at in scored
        ]

    def _position(self, token_id: int, found: TokenLogprobs, num_top: int) -> PositionLogprobs:
        entries = {token_id: self._logprob(token_id, found.logprob, found.rank)}
        for index, other_id in enumerate(found.top_token_ids[:num_top]):
            entries[other_id] = self._logprob(other_id, found.top_logprobs[index], index + 1)
        return entries

    def _logprob(self, token_id: int, logprob: float, rank: int) -> Logprob:
        if self._texts is None:
            return Logprob(logprob, rank, None)
        token = self._texts[token_id]
        data = token.data if token else b""
        return Logprob(logprob, rank, data.decode(errors="replace"), data)


def _output_token_ids(sequence: Sequence, start: int = 0) -> list[int]:
    return sequence.token_ids[
        sequence.num_prompt_tokens + start : sequence.num_known_tokens
    ].tolist()
