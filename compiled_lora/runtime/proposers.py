"""Drafts from a second model, which has its own KV cache under the target's page numbers.

It runs only when it is asked for drafts, and then first catches up on the tokens that it missed.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..model.eagle import EagleDecoder
from ..step import Context, Draft, Plan, Sample, Span
from .runner import Runner


class ModelProposer:
    """A `step.Proposer`. It drafts its likeliest tokens, and waits for the device once."""

    _shift = 0
    """The row at position p takes token p + `_shift`."""

    def __init__(self, runner: Runner, target_vocab_size: int) -> None:
        self._runner, self._target_vocab_size = runner, target_vocab_size
        self.longest = runner.limits.sequence_tokens

    @torch.inference_mode()
    def propose(self, contexts: Sequence[Context]) -> list[Draft]:
        spans = dict(enumerate(self._catch_up([self._missed(context) for context in contexts])))
        rounds: list[Tensor] = []
        owners: list[int] = []
        hidden = None
        while spans:
            tokens, hidden = self._next_tokens(list(spans.values()), hidden)
            rounds.append(tokens)
            owners += spans
            spans = {
                owner: span._replace(tokens=[-1 - index], position=span.position + len(span.tokens))
                for index, (owner, span) in enumerate(spans.items())
                if contexts[owner].wanted > len(rounds)
            }
        drafts: list[list[int]] = [[] for _ in contexts]
        for owner, token in zip(owners, torch.cat(rounds).tolist(), strict=True):
            drafts[owner].append(token)
        return [Draft(own, self._cached(c)) for own, c in zip(drafts, contexts, strict=True)]

    def _missed(self, context: Context) -> Span:
        # Any token will do in place of one that only the target or its adapter has.
        tokens = context.tokens[context.cached + self._shift :]
        known = np.minimum(tokens, self._runner.decoder.vocab_size - 1).tolist()
        return Span(known, context.cached, context.pages, (0, 0))

    def _catch_up(self, spans: list[Span]) -> list[Span]:
        """Run the spans' starts, in order, until what is left of them fits one step."""
        most = self._runner.limits.step_tokens
        while sum(len(span.tokens) for span in spans) > most:
            room, starts = most, []
            for index, span in enumerate(spans):
                if count := min(len(span.tokens) - 1, room):
                    starts.append(span._replace(tokens=span.tokens[:count]))
                    rest = span.tokens[count:]
                    spans[index] = span._replace(tokens=rest, position=span.position + count)
                    room -= count
            self._runner.forward(Plan(starts), lambda inputs: self._fill(inputs, None))
        return spans

    def _next_tokens(self, spans: Sequence[Span], previous: Tensor | None) -> tuple[Tensor, Tensor]:
        """The token after each span, and the hidden state that it came from."""
        ends = np.cumsum([len(span.tokens) for span in spans])
        plan = Plan(spans, [Sample(end - 1) for end in ends])
        forward = self._runner.forward(plan, lambda inputs: self._fill(inputs, previous))
        hidden, logits = self._runner.logits(forward, forward.sample_rows)
        tokens = self._choose(logits)
        self._runner.sampled[: len(tokens)] = tokens
        return tokens, hidden

    def _fill(self, inputs: Mapping[str, Tensor], previous: Tensor | None) -> None:
        """Add to a step's inputs. `previous` is from the round before, if this is not the first."""

    def _choose(self, logits: Tensor) -> Tensor:
        return logits[:, : self._target_vocab_size].argmax(dim=-1)

    def _cached(self, context: Context) -> int:
        return len(context.tokens) + context.wanted - 1


class EagleProposer(ModelProposer):
    """Position p's row has the target's features at p, and token p + 1.

    Where requests share a prefix, its last row has the next token of the first of them to draft.
    That can cost another a draft, but never changes its answer.
    """

    _shift = 1

    def __init__(self, runner: Runner, target: Runner) -> None:
        super().__init__(runner, target.decoder.vocab_size)
        assert isinstance(runner.decoder, EagleDecoder)
        self._head = runner.decoder
        target.keep_taps = self._head.keep_features

    def _fill(self, inputs: Mapping[str, Tensor], previous: Tensor | None) -> None:
        # Past the target's features, the head's own hidden states stand in for them.
        if previous is None:
            source, rows = self._head.features, inputs["slots"]
        else:
            source, rows = previous, (-1 - inputs["token_ids"]).clamp_(min=0)
        torch.index_select(source, 0, rows, out=inputs["embeddings"])

    def _choose(self, logits: Tensor) -> Tensor:
        return self._head.target_tokens(logits.argmax(dim=-1))

    def _cached(self, context: Context) -> int:
        """Rows that had a stand-in are run again, even if their drafts were right."""
        return len(context.tokens) - 1
