"""One request on its way through the engine: its sequences, their text, and its output."""

from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Any

from .decoding.text import Detokenizer, token_bytes
from .outputs import CompletionOutput, Delta, Logprob, RequestOutput
from .request import Adapters, scaled_requests
from .scheduling.sequence import Sequence
from .step import TokenLogprobs


@dataclass
class Submission:
    """A request that has been checked and tokenised."""

    text: str | None
    token_ids: list[int]
    adapters: Adapters
    leases: Items[object]
    """They keep the adapters' weights, whatever becomes of their ids."""


class Generation:
    def __init__(
        self, request_id: str, submission: Submission, sequences: Items[Sequence], tokenizer: Any
    ) -> None:
        self.request_id = request_id
        self.sequences = sequences
        self._submission = submission
        self.prompt_length = len(submission.token_ids)
        self._sent: dict[Sequence, tuple[int, int] | None] = dict.fromkeys(sequences, (0, 0))
        """The tokens and characters in each answer's deltas so far; None after its last."""
        self._uncounted = 0
        self._params = params = sequences[0].params
        self._tokenizer = tokenizer if params.detokenize else None
        self._texts = {
            sequence: Detokenizer(tokenizer, submission.token_ids, params)
            for sequence in sequences
            if self._tokenizer is not None
        }
        self._logprobs: dict[Sequence, list[dict[int, Logprob]]] = {s: [] for s in sequences}
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    @property
    def finished(self) -> bool:
        return all(sequence.finish_reason for sequence in self.sequences)

    def adapter_names(self) -> set[str | None]:
        """None stands for the base model."""
        requests = scaled_requests(self._submission.adapters)
        return {request.lora_name for request, _ in requests} or {None}

    def release_adapters(self) -> None:
        self._submission.leases = ()

    def read_token(self, sequence: Sequence) -> str | None:
        """Take in a sequence's newest token. Returns the stop string that it completes, if any."""
        token, stop = sequence.tokens[sequence.known - 1], None
        self._uncounted += 1
        if (top := self._params.logprobs) is not None:
            self._logprobs[sequence].append(self._entries(token, sequence.logprobs[-1], top))
        if text := self._texts.get(sequence):
            # A stop token is in the ids but not in the text.
            if sequence.finish_reason != "stop":
                count = sequence.known - sequence.prompt_length
                stop = text.add(token, may_stop=count > self._params.min_tokens)
            if stop or sequence.finish_reason:
                text.finish()
        return stop

    def prompt_text(self) -> str:
        text, ids = self._submission.text, self._submission.token_ids
        return text or (self._tokenizer.decode(ids) if self._tokenizer else "")

    def take_token_count(self) -> int:
        count, self._uncounted = self._uncounted, 0
        return count

    def take_deltas(self) -> list[Delta]:
        """None until the prompt's scores are in, since each answer's first delta has them."""
        scores, deltas = self._prompt_scores(), []
        if scores is None and self._params.prompt_logprobs is not None and not self.finished:
            return []
        for index, (sequence, sent) in enumerate(self._sent.items()):
            count, reason = sequence.known - self.prompt_length, sequence.finish_reason
            if sent is None or (sent[0] == count and not reason):
                continue
            text = self._texts[sequence].text if self._texts else ""
            self._sent[sequence] = None if reason else (count, len(text))
            prompt = [] if sent[0] else zip(self._submission.token_ids, scores or (), strict=False)
            deltas.append(
                Delta(
                    index,
                    text[sent[1] :],
                    sequence.tokens[self.prompt_length + sent[0] : sequence.known].tolist(),
                    self._logprobs[sequence][sent[0] :],
                    reason,
                    sequence.stop_reason,
                    [(e[t] if e else self._logprob(t, 0, 0), e or {}) for t, e in prompt],
                    self.sequences[0].reused or 0,
                )
            )
        return deltas

    def _prompt_scores(self) -> list[dict[int, Logprob] | None] | None:
        first, top = self.sequences[0], self._params.prompt_logprobs
        ids = self._submission.token_ids
        if top is not None and self._prompt_logprobs is None and first.known > len(ids):
            scored = zip(ids[1:], first.prompt_logprobs, strict=True)
            self._prompt_logprobs = [None, *(self._entries(t, found, top) for t, found in scored)]
        return self._prompt_logprobs

    def output(self) -> RequestOutput:
        first, submission = self.sequences[0], self._submission
        return RequestOutput(
            request_id=self.request_id,
            prompt=submission.text,
            prompt_token_ids=submission.token_ids,
            prompt_logprobs=self._prompt_scores(),
            outputs=[self._completion(*item) for item in enumerate(self.sequences)],
            finished=self.finished,
            lora_request=submission.adapters,
            num_cached_tokens=first.reused or 0,
        )

    def _completion(self, index: int, sequence: Sequence) -> CompletionOutput:
        wanted = self._params.logprobs is not None
        return CompletionOutput(
            index=index,
            text=self._texts[sequence].text if self._texts else "",
            token_ids=sequence.tokens[sequence.prompt_length : sequence.known].tolist(),
            cumulative_logprob=sum(t.logprob for t in sequence.logprobs) if wanted else None,
            logprobs=list(self._logprobs[sequence]) if wanted else None,
            finish_reason=sequence.finish_reason,
            stop_reason=sequence.stop_reason,
        )

    def _entries(self, token: int, found: TokenLogprobs, top: int) -> dict[int, Logprob]:
        ranked = zip(found.top_ids[:top], found.top_logprobs, range(1, top + 1), strict=False)
        return {
            id_: self._logprob(id_, logprob, rank)
            for id_, logprob, rank in ((token, found.logprob, found.rank), *ranked)
        }

    def _logprob(self, token: int, logprob: float, rank: int) -> Logprob:
        if self._tokenizer is None:
            return Logprob(logprob, rank, None)
        data = token_bytes(self._tokenizer, token)
        return Logprob(logprob, rank, data.decode(errors="replace"), data)
